// The parts that an engine gains with a device.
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
        downloader(core, device, replicas, attached.staging) {}

  // Starts an upload, if the tensor has been on the device before and there is room.
  bool prefetch(const std::shared_ptr<Tensor>& tensor, const BufferPtr& values, Tick now) {
    auto [has_room, replica] = replicas.prefetch(tensor, now, now + 1, /*may_evict=*/true);
    if (replica) uploader.enqueue(std::move(replica), values);
    return has_room;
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
