# The system's packages that the libraries link. The installed package reads this file too.

find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(hwy CONFIG REQUIRED)
find_package(nlohmann_json 3 CONFIG REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(spillway_uring REQUIRED IMPORTED_TARGET liburing)
pkg_check_modules(spillway_xxhash REQUIRED IMPORTED_TARGET libxxhash>=0.8)
