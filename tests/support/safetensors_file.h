// Writes safetensors files for tests, from the format's description and with none of Spillway's
// code.
#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <vector>

namespace spillway::testing {

// Names are written as they are, so they must need no JSON escapes.
struct FileTensor {
  std::string name;
  std::string dtype;
  std::vector<uint64_t> shape;
  std::string data;
};

template <typename T>
std::string bytes_of(const std::vector<T>& values) {
  const auto* first = reinterpret_cast<const char*>(values.data());
  return {first, first + values.size() * sizeof(T)};
}

inline void write_file(const std::filesystem::path& path, const std::string& contents) {
  std::ofstream file;
  file.exceptions(std::ios::failbit | std::ios::badbit);
  file.open(path, std::ios::binary);
  file << contents;
  file.close();
}

// A file's contents with any header, valid or not.
inline std::string with_header(const std::string& header, const std::string& data = "") {
  return bytes_of<uint64_t>({header.size()}) + header + data;
}

// The data is in the order given. The header is not padded, so it is seldom aligned.
inline std::string safetensors_bytes(const std::vector<FileTensor>& tensors) {
  std::string header = R"({"__metadata__":{"format":"pt"})";
  std::string data;
  for (const FileTensor& tensor : tensors) {
    header += ",\"" + tensor.name + R"(":{"dtype":")" + tensor.dtype + R"(","shape":[)";
    for (size_t i = 0; i < tensor.shape.size(); ++i) {
      if (i > 0) header += ',';
      header += std::to_string(tensor.shape[i]);
    }
    header += R"(],"data_offsets":[)" + std::to_string(data.size()) + ",";
    data += tensor.data;
    header += std::to_string(data.size()) + "]}";
  }
  return with_header(header + "}", data);
}

inline void write_safetensors(const std::filesystem::path& path,
                              const std::vector<FileTensor>& tensors) {
  write_file(path, safetensors_bytes(tensors));
}

inline void write_safetensors_index(const std::filesystem::path& path,
                                    const std::map<std::string, std::string>& file_by_name) {
  std::string json = R"({"metadata":{"total_size":0},"weight_map":{)";
  for (const auto& [name, file] : file_by_name) {
    if (json.back() != '{') json += ',';
    json.append("\"").append(name).append("\":\"").append(file).append("\"");
  }
  write_file(path, json + "}}");
}

}  // namespace spillway::testing
