// Trains a residual network with CUDA kernels of its own, through <spillway/engine.h>. The GPU
// holds a quarter of the weights at a time, and the host a fraction of the optimizer's state. The
// network learns to reverse its input.
//
//   engine_cuda [SPILL_DIR]
//
// Nothing here waits for the GPU but reading the loss. Leases and hand-ins are ordered on `stream`.

#include <cuda_runtime.h>
#include <spillway/engine.h>

#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <vector>

namespace {

constexpr int kBatch = 64;
constexpr int kWidth = 256;
constexpr int kLayers = 16;
constexpr int kSteps = 100;
constexpr int kValues = kBatch * kWidth;
constexpr int kWeights = kWidth * kWidth;
constexpr int kNoGpu = 77;  // what test runners take for "skipped"

[[noreturn]] void stop(const std::string& message, int status = 1) {
  std::fprintf(stderr, "engine_cuda: %s\n", message.c_str());
  std::exit(status);
}

void check(cudaError_t error) {
  if (error != cudaSuccess) stop(cudaGetErrorString(error));
}

void check(const absl::Status& status) {
  if (!status.ok()) stop(std::string(status.message()), absl::IsUnavailable(status) ? kNoGpu : 1);
}

template <typename T>
T check(absl::StatusOr<T> result) {
  check(result.status());
  return *std::move(result);
}

// Each kernel has a block for each row of its result, and a thread for each column.

// y = x + tanh(x W), so the branch is y - x.
__global__ void forward(const float* x, const float* weights, float* y) {
  const int at = blockIdx.x * kWidth + threadIdx.x;
  float sum = 0;
  for (int in = 0; in < kWidth; ++in)
    sum += x[blockIdx.x * kWidth + in] * weights[in * kWidth + threadIdx.x];
  y[at] = x[at] + tanhf(sum);
}

// The gradient of the mean squared error.
__global__ void compare(const float* y, const float* input, float* dy) {
  const int row = blockIdx.x * kWidth;
  dy[row + threadIdx.x] =
      2 * (y[row + threadIdx.x] - input[row + kWidth - 1 - threadIdx.x]) / kValues;
}

__global__ void through_tanh(const float* x, const float* y, const float* dy, float* dsum) {
  const int at = blockIdx.x * kWidth + threadIdx.x;
  dsum[at] = dy[at] * (1 - (y[at] - x[at]) * (y[at] - x[at]));
}

__global__ void weight_gradient(const float* x, const float* dsum, float* gradient) {
  float sum = 0;
  for (int row = 0; row < kBatch; ++row)
    sum += x[row * kWidth + blockIdx.x] * dsum[row * kWidth + threadIdx.x];
  gradient[blockIdx.x * kWidth + threadIdx.x] = sum;
}

// Turns dy into dx.
__global__ void input_gradient(const float* dsum, const float* weights, float* dy) {
  float sum = 0;
  for (int out = 0; out < kWidth; ++out)
    sum += dsum[blockIdx.x * kWidth + out] * weights[threadIdx.x * kWidth + out];
  dy[blockIdx.x * kWidth + threadIdx.x] += sum;
}

float* device_floats(size_t count) {
  float* memory = nullptr;
  check(cudaMalloc(&memory, count * sizeof(float)));
  return memory;
}

}  // namespace

int main(int argc, char** argv) {
  spillway::Config config;
  config.host_budget = spillway::Bytes::mib(8);
  config.device_budget = spillway::Bytes::mib(1);
  if (argc > 1) config.spill_dirs = {argv[1]};
  auto engine = check(spillway::Engine::create(config));
  check(engine.use_device(0));

  std::vector<spillway::Parameter> layers(kLayers);
  for (int i = 0; i < kLayers; ++i) {
    layers[i] = check(
        engine.add_parameter({"layer." + std::to_string(i), spillway::DType::kFloat32, kWeights}));
  }
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  const spillway::DeviceStream on{stream};
  float* const values = device_floats((kLayers + 1) * kValues);
  float* const dy = device_floats(kValues);
  float* const dsum = device_floats(kValues);
  float* const gradient = device_floats(kWeights);
  const auto x = [&](int layer) { return values + layer * kValues; };

  std::mt19937 random(0);
  std::vector<float> host(kValues);
  for (float& value : host) value = std::uniform_real_distribution<float>(-1, 1)(random);
  check(
      cudaMemcpyAsync(x(0), host.data(), kValues * sizeof(float), cudaMemcpyHostToDevice, stream));

  std::vector<double> losses;
  for (int step = 0; step <= kSteps; ++step) {
    for (int i = 0; i < kLayers; ++i) {
      // The lease may end before the kernel has run.
      const auto lease = check(engine.lease(layers[i].weights, spillway::Access::kRead, on));
      forward<<<kBatch, kWidth, 0, stream>>>(x(i), lease.as<const float>().data(), x(i + 1));
    }
    compare<<<kBatch, kWidth, 0, stream>>>(x(kLayers), x(0), dy);
    if (step % 20 == 0) {
      check(cudaMemcpyAsync(host.data(), dy, kValues * sizeof(float), cudaMemcpyDeviceToHost,
                            stream));
      check(cudaStreamSynchronize(stream));
      losses.push_back(std::inner_product(host.begin(), host.end(), host.begin(), 0.0) * kValues /
                       4);
      std::printf("step %3d  loss %.4f\n", step, losses.back());
    }

    for (int i = kLayers; i-- > 0;) {
      through_tanh<<<kBatch, kWidth, 0, stream>>>(x(i), x(i + 1), dy, dsum);
      weight_gradient<<<kWidth, kWidth, 0, stream>>>(x(i), dsum, gradient);
      // The next layer's kernels may use `gradient` again at once.
      check(
          engine.accumulate(layers[i].gradient, std::as_bytes(std::span(gradient, kWeights)), on));
      const auto lease = check(engine.lease(layers[i].weights, spillway::Access::kRead, on));
      input_gradient<<<kBatch, kWidth, 0, stream>>>(dsum, lease.as<const float>().data(), dy);
    }
    check(cudaGetLastError());
    check(engine.step(layers, {.lr = 1e-3}));
    for (const auto& layer : layers) check(engine.clear(layer.gradient));
  }
  check(engine.synchronize());

  const spillway::Stats stats = engine.stats();
  std::printf("%s: peak %s, uploaded %s\n", stats.device_name.c_str(),
              to_string(spillway::Bytes(stats.device.peak_bytes)).c_str(),
              to_string(spillway::Bytes(stats.uploaded_bytes)).c_str());
  if (!(losses.back() < losses.front() / 10)) stop("the loss did not fall to a tenth");
}
