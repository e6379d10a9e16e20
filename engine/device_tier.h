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

  const int index;
  tier::Device& device;
  Replicas replicas;
  Uploader uploader;
  Downloader downloader;
};

}  // namespace spillway::engine
