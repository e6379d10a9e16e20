// Prints the bytes a second that a folder's drive gives to reads and writes together.

#include <CLI/CLI.hpp>
#include <iostream>

#include "bench/drive_probe.h"

int main(int argc, char** argv) {
  using spillway::Bytes;
  CLI::App app("Fills a file, and then times reading and writing all of it at once.");
  std::vector<std::filesystem::path> folders;
  uint64_t file_gib = 2;
  app.add_option("folders", folders, "One on each drive");
  app.add_option("--gib", file_gib,
                 "A drive's caches flatter a file that is smaller than the job's")
      ->check(CLI::Range(1, 1 << 20))
      ->capture_default_str();
  CLI11_PARSE(app, argc, argv);
  spillway::bench::DriveProbe probe(folders, Bytes::gib(file_gib).count(), Bytes::mib(256).count());
  std::cout << probe.bytes_per_second() << '\n';
}
