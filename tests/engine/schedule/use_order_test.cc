#include "engine/schedule/use_order.h"

#include <gtest/gtest.h>

namespace spillway::engine {
namespace {

using Uses = std::vector<UseOrder::Symbol>;

constexpr UseOrder::Symbol kLayers = 100;

Uses forward(UseOrder::Symbol first = 0) {
  Uses uses;
  for (UseOrder::Symbol layer = 0; layer < kLayers; ++layer) uses.push_back(first + layer);
  return uses;
}

Uses forward_and_backward(UseOrder::Symbol first = 0) {
  Uses uses = forward(first);
  for (UseOrder::Symbol layer = kLayers; layer-- > 0;) uses.push_back(first + layer);
  return uses;
}

size_t surprises(UseOrder& order, const Uses& uses) {
  size_t count = 0;
  for (const auto symbol : uses) count += order.use(symbol) ? 0 : 1;
  return count;
}

size_t train(UseOrder& order, const Uses& uses = forward_and_backward(), uint64_t optimizer = 1) {
  const size_t count = surprises(order, uses);
  order.end_phase(optimizer);
  return count;
}

TEST(UseOrder, TheSecondStepHoldsNoSurprise) {
  UseOrder order;
  train(order);
  EXPECT_EQ(train(order), 0);
}

TEST(UseOrder, KnowsWhenEachLayerIsNextNeeded) {
  UseOrder order;
  train(order);
  const Uses uses = forward_and_backward();
  const Tick start = order.now();
  EXPECT_EQ(order.first_use(7), start + 8);
  for (size_t i = 0; i < uses.size(); ++i) {
    order.use(uses[i]);
    // Forward, a layer is next used in backward. Backward, it is in the next step's forward.
    const Tick position = i < kLayers ? 2 * kLayers - 1 - i : 2 * kLayers + uses[i];
    ASSERT_EQ(order.next_use(uses[i]), start + 1 + position) << i;
  }
}

TEST(UseOrder, FollowsEvaluationAndIsBackOnTrackWithinAStep) {
  UseOrder order;
  train(order);
  train(order);
  size_t evaluating = 0;
  for (int batch = 0; batch < 2000; ++batch) evaluating += surprises(order, forward());
  EXPECT_LT(evaluating, 20);
  EXPECT_LE(train(order), 2);
  EXPECT_EQ(train(order), 0);
}

TEST(UseOrder, BelievesALongerStepTheSecondTime) {
  UseOrder order;
  train(order);
  train(order);
  Uses twice = forward_and_backward();
  const Uses once = twice;
  twice.insert(twice.end(), once.begin(), once.end());
  train(order, twice);
  train(order, twice);
  EXPECT_EQ(train(order, twice), 0);
}

TEST(UseOrder, KeepsARecordForEachOptimizer) {
  UseOrder order;
  size_t count = 0;
  for (int round = 0; round < 3; ++round) {
    count = train(order, forward_and_backward(0), 1) + train(order, forward_and_backward(500), 2);
  }
  EXPECT_EQ(count, 0);
}

TEST(UseOrder, ADroppedOrNewLayerCostsOneOrTwoSurprises) {
  UseOrder order;
  train(order);
  Uses changed = forward_and_backward();
  std::erase(changed, 40);
  changed.insert(changed.begin() + 10, 999);
  EXPECT_LE(train(order, changed), 6);
}

}  // namespace
}  // namespace spillway::engine
