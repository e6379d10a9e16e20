// Prints the bytes a second that a folder's drive gives to reads and writes together.

#include <iostream>

#include "bench/drive_probe.h"

int main(int argc, char** argv) {
  using spillway::Bytes;
  const std::vector<std::filesystem::path> folders(argv + 1, argv + argc);
  spillway::bench::DriveProbe probe(folders, Bytes::gib(2).count(), Bytes::mib(256).count());
  std::cout << probe.bytes_per_second() << '\n';
}
