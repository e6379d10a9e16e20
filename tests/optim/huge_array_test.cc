#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "optim/adam.h"
#include "optim/gradient.h"
#include "optim/split_master.h"

namespace spillway::optim {
namespace {

constexpr size_t kWindowElements = size_t{1} << 20;
constexpr size_t kWindows = (size_t{1} << 31) / kWindowElements + 1;

void check(bool succeeded, const char* call) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), call);
}

// A long array in little memory: one window of it, mapped again and again.
template <typename T>
class RepeatedArray {
 public:
  RepeatedArray() {
    const int file = memfd_create("window", MFD_CLOEXEC);
    check(file >= 0 && ftruncate(file, kWindowBytes) == 0, "memfd");
    void* range =
        mmap(nullptr, kWindows * kWindowBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    check(range != MAP_FAILED, "mmap");
    data_ = static_cast<T*>(range);
    for (size_t i = 0; i < kWindows; ++i) {
      check(mmap(data_ + i * kWindowElements, kWindowBytes, PROT_READ | PROT_WRITE,
                 MAP_SHARED | MAP_FIXED | MAP_POPULATE, file, 0) != MAP_FAILED,
            "mmap");
    }
    close(file);
  }
  ~RepeatedArray() { munmap(data_, kWindows * kWindowBytes); }
  RepeatedArray(const RepeatedArray&) = delete;
  RepeatedArray& operator=(const RepeatedArray&) = delete;

  T* data() const { return data_; }

 private:
  static constexpr size_t kWindowBytes = kWindowElements * sizeof(T);
  T* data_;
};

TEST(HugeArray, EveryElementBeyondTwoToThe31IsUpdatedAndSummed) {
  constexpr size_t kTailElements = 1001;
  constexpr size_t kElements = (size_t{1} << 31) + kTailElements;
  const RepeatedArray<uint16_t> weight, master, gradient;
  const RepeatedArray<float> m, v;
  std::fill_n(gradient.data(), kWindowElements, 0x3f80);  // 1 in bf16

  // These make each visit to an element add exactly 1 to its weight.
  const AdamCoefficients count_visits{.step_size = -1};
  adam_update(count_visits, {.elements = kElements,
                             .weight_dtype = DType::kBFloat16,
                             .gradient_dtype = DType::kBFloat16,
                             .weight = weight.data(),
                             .master = master.data(),
                             .gradient = gradient.data(),
                             .m = m.data(),
                             .v = v.data()});

  for (size_t i = 0; i < kWindowElements; ++i) {
    const size_t visits = i < kTailElements ? kWindows : kWindows - 1;
    ASSERT_EQ(join_master({weight.data()[i], master.data()[i]}), static_cast<float>(visits)) << i;
  }
  EXPECT_EQ(add_squares(0, {DType::kBFloat16, gradient.data()}, kElements), double{kElements});
}

}  // namespace
}  // namespace spillway::optim
