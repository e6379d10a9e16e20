#include "engine/access/group.h"

#include "core/status.h"
#include "core/wire.h"

namespace spillway::engine {

absl::StatusOr<Barrier> Group::barrier(const std::string& /*what*/,
                                       const absl::StatusOr<std::string>& own) {
  SPILLWAY_RETURN_IF_ERROR(own.status());
  return Barrier{{*own}};
}

absl::StatusOr<std::vector<std::string>> Group::all_gather(const std::string& what,
                                                           const absl::StatusOr<std::string>& own) {
  SPILLWAY_ASSIGN_OR_RETURN(Barrier met, barrier(what, own));
  return std::move(met.notes);
}

absl::Status Group::agree(const std::string& what, const absl::Status& own) {
  return barrier(what, empty_note(own)).status();
}

absl::StatusOr<double> Group::add_up(const std::string& what, const absl::StatusOr<double>& own,
                                     Barrier* kept) {
  using Note = absl::StatusOr<std::string>;
  SPILLWAY_ASSIGN_OR_RETURN(Barrier met,
                            barrier(what, own.ok() ? Note(wire::packed(*own)) : own.status()));
  double sum = 0;
  for (const std::string& note : met.notes) sum += wire::unpacked<double>(note);
  if (kept != nullptr) *kept = std::move(met);
  return sum;
}

absl::StatusOr<std::vector<TensorPtr>> Group::gradients_of(std::span<const Parameter> parameters,
                                                           const std::string& /*what*/) {
  std::vector<TensorPtr> gradients(parameters.size());
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (parameters[i].gradient == TensorId::kNone) continue;
    SPILLWAY_ASSIGN_OR_RETURN(const TensorAccessPtr gradient,
                              registry_.find_gradient(parameters[i].gradient));
    gradients[i] = gradient->tensor;
  }
  return gradients;
}

}  // namespace spillway::engine
