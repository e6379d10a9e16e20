#include "optim/patch.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace spillway::optim {
namespace {

// A patch is a row of blocks. Each has a header, a bit for each element that says whether it has
// changed, the new values of those, the places of the undecided ones, and then their part of each
// array in turn.
constexpr size_t kBlockElements = 4096;
constexpr size_t kWordBits = 64;
using Bits = std::array<uint64_t, kBlockElements / kWordBits>;
using Places = std::array<uint16_t, kBlockElements>;

struct Header {
  size_t words() const { return divide_up(elements, kWordBits); }

  uint64_t first = 0;
  uint32_t bytes = 0;  // of the whole block
  uint16_t elements = 0;
  uint16_t undecided = 0;
};

// One of the arrays that an update reads, beside the weights.
struct Column {
  size_t bytes = 0;  // zero if there is no such array
  size_t group_elements = 1;
};
// The master, the gradient, and the rule's arrays.
using Columns = std::array<Column, 2 + kMaxStateArrays>;

Columns columns_of(const UpdateRule& rule, const RuleOptions& options, const UpdateArrays& arrays) {
  Columns columns = {
      {{master_bytes(arrays.weight_dtype, rule.format)}, {size_of(arrays.gradient_dtype)}}};
  for (size_t i = 0; i < rule.arrays_for(options); ++i)
    columns[2 + i] = {rule.arrays[i].group_bytes, rule.arrays[i].group_elements};
  return columns;
}

struct Workspace {
  using Array = std::array<std::byte, kBlockElements * sizeof(float)>;

  alignas(64) Array weights;
  std::array<Array, std::tuple_size_v<Columns>> columns;
  std::array<Verdict, kBlockElements> verdicts;
  Places places;
};

Workspace& workspace() {
  static thread_local std::vector<Workspace> own(1);
  return own[0];
}

// With a constant size, the compiler makes a copy one move.
void copy_value(std::byte* to, const std::byte* from, size_t bytes) {
  if (bytes == 2) {
    std::memcpy(to, from, 2);
  } else if (bytes == 4) {
    std::memcpy(to, from, 4);
  } else {
    std::memcpy(to, from, bytes);
  }
}

// Returns how many elements have that verdict, which is a single bit. The product gathers the
// lowest bits of eight bytes into its top byte.
size_t mark(const Verdict* verdicts, size_t words, Verdict wanted, Bits& bits) {
  static_assert(std::endian::native == std::endian::little);
  const int shift = std::countr_zero(static_cast<unsigned>(wanted));
  size_t count = 0;
  for (size_t word = 0; word < words; ++word) {
    bits[word] = 0;
    for (size_t at = 0; at < kWordBits; at += 8) {
      uint64_t eight = 0;
      std::memcpy(&eight, verdicts + word * kWordBits + at, sizeof(eight));
      bits[word] |= ((eight >> shift & 0x0101010101010101) * 0x0102040810204080) >> 56 << at;
    }
    count += std::popcount(bits[word]);
  }
  return count;
}

template <typename Each>
void for_each_marked(const Bits& bits, size_t words, Each each) {
  for (size_t word = 0; word < words; ++word) {
    for (uint64_t rest = bits[word]; rest != 0; rest &= rest - 1)
      each(word * kWordBits + std::countr_zero(rest));
  }
}

void add_block(const UpdateRule& rule, const UpdateGuess& guess, const UpdateArrays& arrays,
               std::vector<std::byte>& patch) {
  Workspace& work = workspace();
  Header header{.first = arrays.first, .elements = static_cast<uint16_t>(arrays.elements)};
  const size_t words = header.words();
  std::fill(work.verdicts.data() + arrays.elements, work.verdicts.data() + words * kWordBits,
            Verdict::kSame);
  judge_update(rule, guess, arrays, work.verdicts.data(), work.weights.data());
  Bits changed;
  Bits undecided;
  const size_t changes = mark(work.verdicts.data(), words, Verdict::kChanged, changed);
  header.undecided = mark(work.verdicts.data(), words, Verdict::kUndecided, undecided);

  const size_t width = size_of(arrays.weight_dtype);
  const Columns columns = columns_of(rule, guess.low.options, arrays);
  header.bytes = sizeof(header) + words * sizeof(uint64_t) + changes * width +
                 header.undecided * sizeof(uint16_t);
  for (const Column& column : columns) header.bytes += header.undecided * column.bytes;
  patch.resize(patch.size() + header.bytes);
  std::byte* out = patch.data() + patch.size() - header.bytes;
  const auto put = [&](const void* from, size_t bytes) {
    copy_value(out, static_cast<const std::byte*>(from), bytes);
    out += bytes;
  };

  put(&header, sizeof(header));
  put(changed.data(), words * sizeof(uint64_t));
  for_each_marked(changed, words, [&](size_t place) { put(&work.weights[place * width], width); });
  size_t count = 0;
  for_each_marked(undecided, words, [&](size_t place) { work.places[count++] = place; });
  put(work.places.data(), count * sizeof(uint16_t));
  const auto& [first, second, third] = arrays.state;
  const std::array<const void*, columns.size()> sources = {arrays.master, arrays.gradient, first,
                                                           second, third};
  for (size_t i = 0; i < columns.size(); ++i) {
    const auto [bytes, group_elements] = columns[i];
    const int shift = std::countr_zero(group_elements);
    for (size_t each = 0; bytes > 0 && each < count; ++each)
      put(static_cast<const std::byte*>(sources[i]) + (work.places[each] >> shift) * bytes, bytes);
  }
}

// `in` is what follows the header.
void apply_block(const UpdateRule& rule, const UpdateInputs& inputs, const Header& header,
                 const std::byte* in, const UpdateArrays& arrays) {
  const auto take = [&](void* to, size_t bytes) {
    if (to != nullptr) copy_value(static_cast<std::byte*>(to), in, bytes);
    in += bytes;
  };
  const size_t width = size_of(arrays.weight_dtype);
  // Null for an element that is not among the arrays'.
  const auto weight_at = [&](size_t place) -> std::byte* {
    const uint64_t index = header.first + place - arrays.first;
    return index < arrays.elements ? static_cast<std::byte*>(arrays.weight) + index * width
                                   : nullptr;
  };
  Bits changed;
  take(changed.data(), header.words() * sizeof(uint64_t));
  for_each_marked(changed, header.words(), [&](size_t place) { take(weight_at(place), width); });
  if (header.undecided == 0) return;

  // The undecided elements go through the kernel side by side. Compact state is rounded by an
  // element's place, so there they keep their places, among zeros.
  Workspace& work = workspace();
  const bool in_place = rule.format == StateFormat::kCompact;
  const size_t elements = in_place ? header.elements : header.undecided;
  const auto slot_of = [&](size_t each) { return in_place ? work.places[each] : each; };
  take(work.places.data(), header.undecided * sizeof(uint16_t));
  const Columns columns = columns_of(rule, inputs.options, arrays);
  std::array<void*, columns.size()> filled{};
  for (size_t i = 0; i < columns.size(); ++i) {
    const auto [bytes, group_elements] = columns[i];
    if (bytes == 0) continue;
    filled[i] = work.columns[i].data();
    std::memset(filled[i], 0, divide_up(elements, group_elements) * bytes);
    const int shift = std::countr_zero(group_elements);
    for (size_t each = 0; each < header.undecided; ++each)
      take(&work.columns[i][(slot_of(each) >> shift) * bytes], bytes);
  }
  const auto for_each_weight = [&](auto visit) {
    for (size_t each = 0; each < header.undecided; ++each) {
      if (std::byte* const weight = weight_at(work.places[each]))
        visit(weight, &work.weights[slot_of(each) * width]);
    }
  };
  std::memset(work.weights.data(), 0, elements * width);
  for_each_weight([&](std::byte* weight, std::byte* slot) { copy_value(slot, weight, width); });
  rule.update(inputs, {header.first,
                       elements,
                       arrays.weight_dtype,
                       arrays.gradient_dtype,
                       work.weights.data(),
                       filled[0],
                       filled[1],
                       {filled[2], filled[3], filled[4]}});
  for_each_weight([&](std::byte* weight, std::byte* slot) { copy_value(weight, slot, width); });
}

}  // namespace

void extend_patch(const UpdateRule& rule, const UpdateGuess& guess, const UpdateArrays& arrays,
                  std::vector<std::byte>& patch) {
  const Columns columns = columns_of(rule, guess.low.options, arrays);
  for (size_t done = 0; done < arrays.elements; done += kBlockElements) {
    const auto from = [&](const void* array, const Column& column) -> void* {
      if (column.bytes == 0) return nullptr;
      return static_cast<std::byte*>(const_cast<void*>(array)) +
             done / column.group_elements * column.bytes;
    };
    const auto& [first, second, third] = arrays.state;
    add_block(rule, guess,
              {arrays.first + done,
               std::min(kBlockElements, arrays.elements - done),
               arrays.weight_dtype,
               arrays.gradient_dtype,
               from(arrays.weight, {size_of(arrays.weight_dtype)}),
               from(arrays.master, columns[0]),
               from(arrays.gradient, columns[1]),
               {from(first, columns[2]), from(second, columns[3]), from(third, columns[4])}},
              patch);
  }
}

void apply_patch(const UpdateRule& rule, const UpdateInputs& inputs,
                 std::span<const std::byte> patch, const UpdateArrays& arrays) {
  for (Header header; !patch.empty(); patch = patch.subspan(header.bytes)) {
    std::memcpy(&header, patch.data(), sizeof(header));
    if (header.first < arrays.first + arrays.elements &&
        arrays.first < header.first + header.elements) {
      apply_block(rule, inputs, header, patch.data() + sizeof(header), arrays);
    }
  }
}

}  // namespace spillway::optim
