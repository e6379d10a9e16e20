#include "engine/ranks/negotiation.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include "core/status.h"
#include "core/wire.h"

namespace spillway::engine {
namespace {

auto fields_of(auto& offer) {
  return std::tie(offer.reach, offer.pass, offer.in_line, offer.reads_alone, offer.sends_alone,
                  offer.leaving, offer.wanted, offer.bucket, offer.retired, offer.barrier,
                  offer.failure);
}

absl::Status check_agreement(std::span<const Offer> offers) {
  for (size_t rank = 0; rank < offers.size(); ++rank) {
    if (!offers[rank].failure.empty())
      return absl::AbortedError(absl::StrCat("on rank ", rank, ": ", offers[rank].failure));
  }
  const auto any = [&](auto test) { return std::ranges::any_of(offers, test); };
  const auto at_barrier = [](const Offer& offer) { return !offer.barrier.empty(); };
  if (any([](const Offer& offer) { return offer.leaving; }) && any(at_barrier)) {
    return absl::AbortedError("a rank has ended while others go on: " + describe(offers));
  }
  const auto first = std::ranges::find_if(offers, at_barrier);
  if (any([&](const Offer& offer) {
        return at_barrier(offer) && offer.barrier != first->barrier;
      })) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the ranks differ: ", describe(offers),
        ". Each has to make, change, step and save the same shared tensors in the same order"));
  }
  return absl::OkStatus();
}

}  // namespace

Slice Lanes::take(Slice wanted) {
  const int ranks = static_cast<int>(used_.size());
  // A stretch of whole turns gives each rank the same, wherever it starts.
  const uint64_t turns = (lane_bytes_ - std::ranges::max(used_)) / wanted.block_bytes;
  wanted.end = std::min(wanted.end, wanted.begin + turns * wanted.block_bytes * ranks);
  for (int rank = 0; rank < ranks; ++rank) used_[rank] += wanted.room_at(rank, ranks);
  return wanted;
}

std::string Offer::encoded() const {
  return std::apply([](const auto&... fields) { return wire::packed(fields...); },
                    fields_of(*this));
}

Offer Offer::decode(std::string_view bytes) {
  Offer offer;
  std::apply([&](auto&... fields) { (wire::take(bytes, fields), ...); }, fields_of(offer));
  return offer;
}

absl::StatusOr<ExchangePlan> ExchangePlan::decide(std::span<const Offer> offers) {
  SPILLWAY_RETURN_IF_ERROR(check_agreement(offers));
  uint64_t horizon = UINT64_MAX;
  uint64_t pass = UINT64_MAX;
  ExchangePlan plan{.at_barrier = true, .ends = true};
  for (const Offer& offer : offers) {
    if (offer.in_line) horizon = std::min(horizon, offer.reach);
    if (!offer.bucket.empty()) pass = std::min(pass, offer.pass);
    plan.at_barrier &= !offer.barrier.empty();
    plan.ends &= offer.leaving;
  }
  const auto has_come = [&](const Offer& offer) {
    return !offer.bucket.empty() || offer.pass > pass || !offer.barrier.empty() || offer.leaving;
  };
  const auto is_alone = [](const Offer& offer) { return offer.sends_alone; };
  plan.has_buckets = pass != UINT64_MAX && (std::ranges::all_of(offers, has_come) ||
                                            std::ranges::any_of(offers, is_alone));
  for (const Offer& offer : offers) {
    std::vector<Slice>& bucket = plan.buckets.emplace_back();
    if (plan.has_buckets && offer.pass == pass) bucket = offer.bucket;
    std::vector<Slice>& reads = plan.reads.emplace_back();
    for (const auto& [slice, position] : offer.wanted) {
      if (position < horizon || offer.reads_alone) reads.push_back(slice);
    }
    plan.has_reads |= !reads.empty();
  }
  return plan;
}

std::string describe(std::span<const Offer> offers) {
  std::vector<std::string> doings;
  std::vector<std::string> lines;
  for (size_t rank = 0; rank < offers.size(); ++rank) {
    const Offer& offer = offers[rank];
    const std::string doing = offer.leaving            ? "has ended"
                              : !offer.barrier.empty() ? "waits to " + offer.barrier
                              : !offer.bucket.empty()  ? "has gradients to send"
                                                       : "is busy outside Spillway";
    if (std::ranges::count(doings, doing) > 0) continue;
    doings.push_back(doing);
    lines.push_back(absl::StrCat("rank ", rank, " ", doing));
  }
  return absl::StrJoin(lines, ", and ");
}

// Most texts fit the first call.
absl::StatusOr<std::vector<std::string>> gather_texts(Collectives& collectives,
                                                      const std::string& own) {
  constexpr size_t kFirstBytes = 512;
  const auto ranks = static_cast<size_t>(collectives.ranks());
  std::vector<std::string> framed(ranks);
  const auto gather = [&](std::string part, size_t bytes) {
    part.resize(bytes);
    std::string all(bytes * ranks, '\0');
    SPILLWAY_RETURN_IF_ERROR(collectives.all_gather(std::as_bytes(std::span(part)),
                                                    std::as_writable_bytes(std::span(all))));
    for (size_t rank = 0; rank < ranks; ++rank) framed[rank].append(all, rank * bytes, bytes);
    return absl::OkStatus();
  };
  const std::string sent = wire::packed<uint64_t>(own.size()) + own;
  SPILLWAY_RETURN_IF_ERROR(gather(sent.substr(0, kFirstBytes), kFirstBytes));
  uint64_t most = 0;
  for (const std::string& text : framed)
    most = std::max(most, sizeof(uint64_t) + wire::unpacked<uint64_t>(text));
  if (most > kFirstBytes) {
    SPILLWAY_RETURN_IF_ERROR(
        gather(sent.substr(std::min(sent.size(), kFirstBytes)), most - kFirstBytes));
  }
  for (std::string& text : framed)
    text = text.substr(sizeof(uint64_t), wire::unpacked<uint64_t>(text));
  return framed;
}

}  // namespace spillway::engine
