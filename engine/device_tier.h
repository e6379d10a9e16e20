// The regions that an engine gains with a device.
#pragma once

#include "engine/downloader.h"
#include "engine/uploader.h"

namespace spillway::engine {

struct DeviceTier {
  DeviceTier(Core& core, int device_index, const Settings& settings,
             const tier::AttachedDevice& attached)
      : index(device_index),
        device(*attached.device),
        replicas(device, settings, attached.card_bytes),
        uploader(core, device, replicas),
        downloader(core, device, replicas) {}

  // Starts an upload, if the region has been on the device before and there is room. Returns
  // whether it has its place there.
  bool prefetch(const Region& region, const BufferPtr& values, Tick now) {
    ReplicaPtr replica = replicas.prefetch(region, now, now + 1, /*may_evict=*/true).to_upload;
    if (replica) uploader.enqueue(std::move(replica), values);
    return replicas.holds(region.key());
  }

  // Before others allocate that much of the card. Returns the bytes that it freed or let go of.
  uint64_t make_way(uint64_t coming_bytes) {
    const auto [freed_bytes, enough] = replicas.make_way(coming_bytes);
    Stalls unseen;
    return freed_bytes + (enough ? 0 : downloader.return_loans(0, 0, unseen));
  }

  void await_transfers(Stalls& stalls) {
    downloader.await_all(stalls);
    downloader.return_loans(0, 0, stalls);
    uploader.await_copies(stalls);
  }

  void report(Stats& stats) const {
    replicas.report(stats);
    stats.device_name = device.name();
    for (const Role role : kRoles) {
      Traffic& traffic = stats.device.traffic_by_role[role];
      stats.uploaded_bytes += traffic.bytes_in = uploader.uploaded_bytes(role);
      stats.downloaded_bytes += traffic.bytes_out = downloader.downloaded_bytes(role);
      stats.host.traffic_by_role[role].bytes_in += traffic.bytes_out;
      stats.host.traffic_by_role[role].bytes_out += traffic.bytes_in;
    }
  }

  const int index;
  tier::Device& device;
  Replicas replicas;
  Uploader uploader;
  Downloader downloader;
};

}  // namespace spillway::engine
