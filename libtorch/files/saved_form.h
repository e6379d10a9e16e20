// How a LibTorch tensor is given to a checkpoint.
#pragma once

#include <map>

#include "libtorch/storage/managed_storage.h"
#include "spillway/checkpoint.h"

namespace spillway::libtorch {

// The strides of what is stored in the order of its memory and is not contiguous, by name. As text,
// each is a line "strides S,S,... NAME".
class SavedOrders {
 public:
  SavedOrders() = default;
  explicit SavedOrders(const std::string& text);

  void add(const std::string& name, const Layout& layout);
  const std::string& text() const { return text_; }
  // How something of those sizes is stored under that name. Nothing if it cannot be that one.
  std::optional<Layout> layout_of(const std::string& name, c10::IntArrayRef sizes) const;
  // The same for the sizes that a file has, which are in the order of the memory.
  std::optional<Layout> layout_of(const StoredTensor& stored) const;

 private:
  std::string text_;
  std::map<std::string, std::vector<int64_t>> strides_;
};

// The storage, if the tensor is one stretch of an engine's tensor. A checkpoint then has its
// elements in the order of their memory, and its masters.
ManagedStorage* saved_in_place(const at::Tensor& tensor);
// For a load of all its values, a fill that was put off is not needed.
SavedTensor form_in_place(const std::string& name, const at::Tensor& tensor, bool loading);
// Any other tensor is copied, through a whole one on the CPU with that layout unless it is that.
SavedTensor form_of_copy(const std::string& name, const at::Tensor& tensor, const Layout& layout);

}  // namespace spillway::libtorch
