// Statistics, reports and plans as Python's dataclasses.

#include "python/binding.h"

namespace spillway::python {
namespace {

// The fields go by position, in the order in which both languages declare them.
template <typename... Fields>
py::object record(const char* type, const Fields&... fields);

template <typename T>
py::object field(const T& value) {
  return py::cast(value);
}
py::object field(const Bytes& bytes) { return py::cast(bytes.count()); }
py::object field(const std::optional<Bytes>& bytes) { return bytes ? field(*bytes) : py::none(); }
py::object field(const std::string& text) {
  return py::bytes(text).attr("decode")("utf-8", "replace");
}
py::object field(const Role& role) {
  constexpr PerRole<const char*> kNames = {"parameter", "gradient", "optimizer_state",
                                           "activation"};
  return py::str(kNames[role]);
}
py::object field(const Tier& tier) {
  return py::str(tier == Tier::kDevice ? "device" : tier == Tier::kHost ? "host" : "disk");
}
py::object field(const Traffic& t) { return record("Traffic", t.hits, t.bytes_in, t.bytes_out); }
py::object field(const Stalls& s) {
  return record("Stalls", s.count, s.disk_seconds, s.host_seconds, s.update_seconds,
                s.device_seconds, s.rank_seconds);
}
py::object field(const TensorStalls& s) { return record("TensorStalls", s.name, s.stalls); }
py::object field(const Holder& h) { return record("Holder", h.name, h.role, h.bytes); }
py::object field(const TierStats& t) {
  return record("TierStats", t.budget_bytes, t.used_bytes, t.peak_bytes, t.bytes_by_role,
                t.traffic_by_role);
}
py::object field(const TierReport& t) {
  return record("TierReport", t.budget_bytes, t.used_bytes, t.peak_bytes, t.bytes_by_role,
                t.traffic_by_role, t.limit_bytes, t.outside_bytes, t.largest);
}
py::object field(const TierPlan& t) {
  return record("TierPlan", t.peak_bytes, t.bytes_by_role, t.outside_bytes, t.total_bytes,
                t.min_budget, t.min_limit);
}

template <typename T>
py::object field(const std::vector<T>& values) {
  py::list all;
  for (const T& value : values) all.append(field(value));
  return all;
}

template <typename T>
py::object field(const PerRole<T>& values) {
  py::dict all;
  for (const Role role : kRoles) all[field(role)] = field(values[role]);
  return all;
}

template <typename... Fields>
py::object record(const char* type, const Fields&... fields) {
  return py::module_::import("spillway.reports").attr(type)(field(fields)...);
}

}  // namespace

py::object to_python(const Stats& s) {
  return record("Stats", s.device, s.host, s.disk, s.disk_read_bytes, s.disk_written_bytes,
                s.demand_read_bytes, s.uploaded_bytes, s.demand_uploaded_bytes, s.downloaded_bytes,
                s.relocated_bytes, s.sent_bytes, s.received_bytes, s.stalls, s.stalls_by_role,
                s.stalls_by_tensor, s.steps, s.skipped_steps, s.chunk_bytes, s.prefetch_depth_bytes,
                s.pinned_bytes, s.device_name, s.io_backend, s.direct_io, s.simd,
                s.disk_refuses_writes, s.log_length, s.log_bytes, s.logged_elements,
                s.replayed_elements, s.updated_elements, s.ahead_elements, s.guessed_steps,
                s.wrong_guesses, s.group_size, s.in_place_bytes);
}

py::object to_python(const MemoryReport& r) {
  return record("MemoryReport", r.device, r.host, r.disk, r.saved_outside, r.warnings,
                to_string(r));
}

py::object to_python(const Plan& p) {
  return record("Plan", p.fits, p.problem, p.device, p.host, p.disk, p.step_seconds,
                p.disk_read_bytes, p.disk_written_bytes, p.terabytes_written_per_day, p.log_length,
                to_string(p));
}

py::object to_python(const Thresholds& t) {
  using py::literals::operator""_a;
  return py::dict("host"_a = py::dict("low"_a = t.host.low, "high"_a = t.host.high),
                  "min_spill_size"_a = field(t.min_spill_size),
                  "prefetch_depth"_a = field(t.prefetch_depth),
                  "device_prefetch_depth"_a = field(t.device_prefetch_depth),
                  "lowest_tier"_a = field(t.lowest_tier));
}

}  // namespace spillway::python
