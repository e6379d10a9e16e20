// Trains a small network through <spillway/engine.h>, with no LibTorch, under a budget that holds a
// fraction of its training state. It learns y = sin(3 a) * b.
//
//   engine_mlp [SPILL_DIR]

#include <spillway/engine.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

namespace {

constexpr size_t kBatch = 32;
constexpr size_t kWidth = 128;
constexpr int kHiddenLayers = 4;
constexpr int kSteps = 200;

void check(const absl::Status& status) {
  if (status.ok()) return;
  std::fprintf(stderr, "engine_mlp: %s\n", std::string(status.message()).c_str());
  std::exit(1);
}

template <typename T>
T check(absl::StatusOr<T> result) {
  check(result.status());
  return *std::move(result);
}

using Matrix = std::vector<float>;  // kBatch rows

// The weights are `outputs` rows, each of `inputs` weights and then a bias.
struct Layer {
  size_t inputs;
  size_t outputs;
  bool relu;
  spillway::Parameter parameter;

  size_t elements() const { return outputs * (inputs + 1); }
};

Layer make_layer(spillway::Engine& engine, const std::string& name, size_t inputs, size_t outputs,
                 bool relu, std::mt19937& random) {
  Layer layer{inputs, outputs, relu};
  layer.parameter = check(engine.add_parameter({.name = name, .elements = layer.elements()}));
  const auto lease = check(engine.lease(layer.parameter.weights, spillway::Access::kOverwrite));
  std::normal_distribution<float> normal(0, 1 / std::sqrt(static_cast<float>(inputs)));
  for (float& weight : lease.as<float>()) weight = normal(random);
  return layer;
}

Matrix forward(spillway::Engine& engine, const Layer& layer, const Matrix& x) {
  // This waits for this layer's update alone. Later layers are still being updated meanwhile.
  const auto lease = check(engine.lease(layer.parameter.weights));
  Matrix y(kBatch * layer.outputs);
  for (size_t row = 0; row < kBatch; ++row) {
    for (size_t out = 0; out < layer.outputs; ++out) {
      const auto weights = lease.as<const float>().subspan(out * (layer.inputs + 1));
      float sum = weights[layer.inputs];
      for (size_t in = 0; in < layer.inputs; ++in) sum += weights[in] * x[row * layer.inputs + in];
      y[row * layer.outputs + out] = layer.relu ? std::fmax(sum, 0.0F) : sum;
    }
  }
  return y;
}

// Hands in the layer's gradient, and returns that of its input.
Matrix backward(spillway::Engine& engine, const Layer& layer, const Matrix& x, const Matrix& y,
                const Matrix& dy) {
  const auto lease = check(engine.lease(layer.parameter.weights));
  Matrix dx(x.size());
  std::vector<float> gradient(layer.elements());
  for (size_t row = 0; row < kBatch; ++row) {
    for (size_t out = 0; out < layer.outputs; ++out) {
      if (layer.relu && y[row * layer.outputs + out] <= 0) continue;
      const float delta = dy[row * layer.outputs + out];
      const size_t first = out * (layer.inputs + 1);
      const auto weights = lease.as<const float>().subspan(first);
      for (size_t in = 0; in < layer.inputs; ++in) {
        gradient[first + in] += delta * x[row * layer.inputs + in];
        dx[row * layer.inputs + in] += delta * weights[in];
      }
      gradient[first + layer.inputs] += delta;
    }
  }
  check(engine.accumulate(layer.parameter.gradient, std::as_bytes(std::span(gradient))));
  return dx;
}

// Returns the mean squared error on a fresh batch.
float forward_and_backward(spillway::Engine& engine, const std::vector<Layer>& layers,
                           std::mt19937& random) {
  std::uniform_real_distribution<float> uniform(-1, 1);
  std::vector<Matrix> values = {Matrix(kBatch * 2)};
  for (float& input : values[0]) input = uniform(random);
  for (const Layer& layer : layers) values.push_back(forward(engine, layer, values.back()));

  float loss = 0;
  Matrix delta(kBatch);
  for (size_t row = 0; row < kBatch; ++row) {
    const float error =
        values.back()[row] - std::sin(3 * values[0][2 * row]) * values[0][2 * row + 1];
    loss += error * error / kBatch;
    delta[row] = 2 * error / kBatch;
  }
  for (size_t i = layers.size(); i-- > 0;) {
    delta = backward(engine, layers[i], values[i], values[i + 1], delta);
  }
  return loss;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc > 2 || (argc == 2 && argv[1][0] == '-')) {
    std::fprintf(stderr, "usage: engine_mlp [SPILL_DIR]\n");
    return 2;
  }
  spillway::Config config;
  config.host_budget = spillway::Bytes::kib(384);
  if (argc > 1) config.spill_dirs = {argv[1]};
  auto engine = check(spillway::Engine::create(config));

  std::mt19937 random(0);
  std::vector<Layer> layers = {make_layer(engine, "input", 2, kWidth, true, random)};
  for (int i = 0; i < kHiddenLayers; ++i) {
    layers.push_back(
        make_layer(engine, "hidden." + std::to_string(i), kWidth, kWidth, true, random));
  }
  layers.push_back(make_layer(engine, "output", kWidth, 1, false, random));
  std::vector<spillway::Parameter> parameters;
  parameters.reserve(layers.size());
  for (const Layer& layer : layers) parameters.push_back(layer.parameter);

  float first_loss = 0;
  float loss = 0;
  for (int step = 0; step <= kSteps; ++step) {
    loss = forward_and_backward(engine, layers, random);
    check(engine.clip_grad_norm(parameters, 1.0));
    check(engine.step(parameters, {.lr = 1e-3}));
    for (const auto& parameter : parameters) check(engine.clear(parameter.gradient));
    if (step == 0) first_loss = loss;
    if (step % 40 == 0) std::printf("step %3d  loss %.4f\n", step, static_cast<double>(loss));
  }
  check(engine.synchronize());

  const spillway::Stats stats = engine.stats();
  std::printf("host peak %s, on disk %s, written through %s: %s\n",
              to_string(spillway::Bytes(stats.host.peak_bytes)).c_str(),
              to_string(spillway::Bytes(stats.disk.used_bytes)).c_str(), stats.io_backend.c_str(),
              to_string(spillway::Bytes(stats.disk_written_bytes)).c_str());
  if (loss < first_loss / 10) return 0;
  std::fprintf(stderr, "engine_mlp: the loss did not fall to a tenth of its first value\n");
  return 1;
}
