#include "spillway/safetensors.h"

#include <gmock/gmock.h>
#include <sys/stat.h>

#include <cmath>
#include <numeric>
#include <random>
#include <thread>

#include "tests/support/safetensors_file.h"
#include "tests/support/scratch.h"
#include "tests/support/status.h"

namespace spillway::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::IsNan;

FileTensor floats(const std::string& name, const std::vector<float>& values) {
  return {name, "F32", {values.size()}, bytes_of(values)};
}

const StoredTensor& tensor_in(const SafetensorsReader& reader, const std::string& name) {
  const StoredTensor* tensor = reader.find(name);
  if (tensor == nullptr) throw std::runtime_error("no tensor " + name);
  return *tensor;
}

template <typename T = float>
std::vector<T> values(const SafetensorsReader& reader, const std::string& name,
                      DType dtype = DType::kFloat32) {
  const StoredTensor& tensor = tensor_in(reader, name);
  std::vector<T> out(dtype == DType::kByte ? tensor.bytes / sizeof(T) : tensor.elements);
  must(reader.read(tensor, dtype, 0, std::as_writable_bytes(std::span(out))));
  return out;
}

std::vector<std::string> names(const SafetensorsReader& reader) {
  std::vector<std::string> result;
  for (const StoredTensor& tensor : reader.tensors()) result.push_back(tensor.name);
  return result;
}

class Safetensors : public ::testing::Test {
 protected:
  SafetensorsReader load(const std::string& contents) const {
    write_file(file, contents);
    return must(SafetensorsReader::open(file));
  }
  SafetensorsReader load(const FileTensor& tensor) const {
    return load(safetensors_bytes({tensor}));
  }
  SafetensorsReader load_folder() const { return must(SafetensorsReader::open(folder)); }
  std::string folder_error() const { return error_of(SafetensorsReader::open(folder)); }

  void expect_refused(const std::string& contents, const std::string& fault) const {
    write_file(file, contents);
    EXPECT_THAT(error_of(SafetensorsReader::open(file)),
                AllOf(HasSubstr(file.string()), HasSubstr(fault), HasSubstr("; ")));
  }

  ScratchDir scratch;
  const fs::path folder = scratch.path();
  const fs::path file = folder / "model.safetensors";
  const fs::path index = folder / "model.safetensors.index.json";
};

TEST_F(Safetensors, ListsTensorsByNameWithTheirShapes) {
  const auto reader = load(with_header(
      R"({"z":{"dtype":"BF16","shape":[2,3],"data_offsets":[0,12],"extra":[{"shape":-1}]},)"
      R"("__metadata__":null,"\u00e9":{"data_offsets":[20,20],"shape":[0],"dtype":"U8"},)"
      R"("a":{"dtype":"I64","shape":[1],"data_offsets":[12,20]}}   )",
      std::string(20, 'x')));
  EXPECT_THAT(names(reader), ElementsAre("a", "z", "\xc3\xa9"));
  const StoredTensor& z = tensor_in(reader, "z");
  EXPECT_EQ(z.dtype, "BF16");
  EXPECT_THAT(z.shape, ElementsAre(2, 3));
  EXPECT_EQ(z.elements, 6);
  EXPECT_EQ(z.bytes, 12);
  EXPECT_EQ(reader.find("b"), nullptr);
}

TEST_F(Safetensors, EmptyScalarAndUnalignedTensorsLoad) {
  const auto reader = load(safetensors_bytes({{"odd", "U8", {1}, "x"},
                                              {"empty", "F32", {3, 0, uint64_t{1} << 62}, ""},
                                              {"scalar", "F64", {}, bytes_of<double>({2.5})},
                                              floats("w", {1, 2})}));
  EXPECT_THAT(values(reader, "empty"), IsEmpty());
  EXPECT_THAT(values<uint16_t>(reader, "empty", DType::kBFloat16), IsEmpty());
  EXPECT_THAT(values(reader, "scalar"), ElementsAre(2.5));
  EXPECT_THAT(values(reader, "w"), ElementsAre(1, 2));
  EXPECT_THAT(names(load(with_header("{}"))), IsEmpty());
}

TEST_F(Safetensors, DtypesThatCannotBeTrainedDoNotStopTheOthers) {
  const auto reader = load(safetensors_bytes({{"fp8", "F8_E4M3", {3}, "abc"},
                                              {"fp4", "F4", {4}, "de"},
                                              {"fp6", "F6_E2M3", {4}, "fgh"},
                                              {"future", "Q3", {100}, "ij"},
                                              floats("w", {7})}));
  EXPECT_THAT(values(reader, "w"), ElementsAre(7));
  EXPECT_THAT(values<char>(reader, "fp4", DType::kByte), ElementsAre('d', 'e'));
  EXPECT_THAT(values<char>(reader, "future", DType::kByte), ElementsAre('i', 'j'));
  std::vector<std::byte> out(4);
  EXPECT_THAT(error_of(reader.read(tensor_in(reader, "fp8"), DType::kFloat32, 0, out)),
              AllOf(HasSubstr("'fp8'"), HasSubstr("F8_E4M3"), HasSubstr("export it as")));
}

TEST_F(Safetensors, NarrowingRoundsToNearestEven) {
  const auto reader = load(floats("w", {1 + 0x1p-8F, 1 + 0x3p-8F, 1 + 0x1p-11F, 1 + 0x3p-11F, -0.0F,
                                        65520, 0x3p-25F, -INFINITY}));
  EXPECT_THAT(values<uint16_t>(reader, "w", DType::kBFloat16),
              ElementsAre(0x3f80, 0x3f82, 0x3f80, 0x3f80, 0x8000, 0x4780, 0x33c0, 0xff80));
  EXPECT_THAT(values<uint16_t>(reader, "w", DType::kFloat16),
              ElementsAre(0x3c04, 0x3c0c, 0x3c00, 0x3c02, 0x8000, 0x7c00, 0x0002, 0xfc00));
}

// Each value is just above a tie. Rounded once it would go up; fp32 first makes it the tie.
TEST_F(Safetensors, DoublesRoundThroughFp32AsInLibTorch) {
  const auto reader = load(
      {"w", "F64", {3}, bytes_of<double>({1 + 0x1p-8 + 0x1p-40, 1 + 0x1p-11 + 0x1p-40, 1e300})});
  EXPECT_THAT(values<uint16_t>(reader, "w", DType::kBFloat16), ElementsAre(0x3f80, 0x3f80, 0x7f80));
  EXPECT_THAT(values<uint16_t>(reader, "w", DType::kFloat16), ElementsAre(0x3c04, 0x3c00, 0x7c00));
  EXPECT_THAT(values(reader, "w"), ElementsAre(1 + 0x1p-8F, 1 + 0x1p-11F, INFINITY));
}

TEST_F(Safetensors, SixteenBitTypesWidenExactlyAndConvertToEachOther) {
  const auto reader =
      load(safetensors_bytes({{"half", "F16", {3}, bytes_of<uint16_t>({0xc100, 0x0001, 0x7bff})},
                              {"brain", "BF16", {2}, bytes_of<uint16_t>({0xc020, 0x4780})},
                              {"nan", "BF16", {1}, bytes_of<uint16_t>({0x7f81})}}));
  EXPECT_THAT(values(reader, "half"), ElementsAre(-2.5, 0x1p-24F, 65504));
  EXPECT_THAT(values(reader, "brain"), ElementsAre(-2.5, 65536));
  EXPECT_THAT(values<uint16_t>(reader, "half", DType::kBFloat16),
              ElementsAre(0xc020, 0x3380, 0x4780));
  EXPECT_THAT(values<uint16_t>(reader, "brain", DType::kFloat16), ElementsAre(0xc100, 0x7c00));
  EXPECT_THAT(values(reader, "nan"), ElementsAre(IsNan()));
  EXPECT_THAT(values<uint16_t>(reader, "nan", DType::kBFloat16), ElementsAre(0x7f81));
}

TEST_F(Safetensors, ThreadsReadLongRangesIntoUnalignedBuffers) {
  std::vector<double> ramp(100'000);
  std::iota(ramp.begin(), ramp.end(), 0);
  const auto reader = load({"w", "F64", {ramp.size()}, bytes_of(ramp)});
  const auto read_from = [&](size_t first) {
    std::vector<float> expected(ramp.size() - first);
    std::iota(expected.begin(), expected.end(), first);
    std::string out(1 + expected.size() * sizeof(float), '!');
    must(reader.read(reader.tensors()[0], DType::kFloat32, first,
                     std::as_writable_bytes(std::span(out)).subspan(1)));
    EXPECT_TRUE(out.substr(1) == bytes_of(expected)) << "from " << first;
  };
  const std::jthread other(read_from, 3);
  read_from(40'001);
}

TEST_F(Safetensors, ElementsPastFourGibibytesAreReached) {
  constexpr uint64_t kElements = (uint64_t{1} << 31) + 2;
  const std::string start =
      with_header(R"({"w":{"dtype":"BF16","shape":[2147483650],"data_offsets":[0,4294967300]}})");
  write_file(file, start);
  fs::resize_file(file, start.size() + 2 * (kElements - 1));  // a sparse file
  std::ofstream(file, std::ios::app) << bytes_of<uint16_t>({0x4040});

  const auto reader = load_folder();
  std::vector<float> out(2, -1);
  must(reader.read(reader.tensors()[0], DType::kFloat32, kElements - 2,
                   std::as_writable_bytes(std::span(out))));
  EXPECT_THAT(out, ElementsAre(0, 3));
}

TEST_F(Safetensors, AReadCannotLeaveItsTensor) {
  const auto reader = load(safetensors_bytes({floats("a", {1, 2}), floats("b", {3, 4})}));
  StoredTensor a = tensor_in(reader, "a");
  a.elements = a.bytes = 1000;
  std::vector<std::byte> out(8);
  EXPECT_TRUE(absl::IsOutOfRange(reader.read(a, DType::kFloat32, 1, out)));
  EXPECT_TRUE(absl::IsOutOfRange(reader.read(a, DType::kByte, 1, out)));
  EXPECT_TRUE(absl::IsOutOfRange(reader.read(a, DType::kFloat32, ~uint64_t{0}, out)));
  EXPECT_THAT(error_of(reader.read(a, DType::kFloat32, 0, std::span(out).first(7))),
              HasSubstr("not a whole number"));
  EXPECT_TRUE(absl::IsNotFound(reader.read({.name = "c"}, DType::kFloat32, 0, out)));
}

TEST_F(Safetensors, AFileCutAfterOpeningGivesAnError) {
  const auto reader = load(floats("w", {1, 2}));
  fs::resize_file(file, fs::file_size(file) - 1);
  std::vector<std::byte> out(8);
  EXPECT_THAT(error_of(reader.read(reader.tensors()[0], DType::kFloat32, 0, out)),
              AllOf(HasSubstr("DATA_LOSS"), HasSubstr(file.string()), HasSubstr("'w'")));
}

TEST_F(Safetensors, EachFaultInAHeaderIsNamed) {
  const auto entry = [](const std::string& name, const std::string& dtype, const std::string& shape,
                        const std::string& offsets) {
    return '"' + name + R"(":{"dtype":")" + dtype + R"(","shape":)" + shape +
           R"(,"data_offsets":)" + offsets + "}";
  };
  const std::string a = entry("a", "U8", "[4]", "[0,4]");
  const std::vector<std::pair<std::string, std::string>> cases = {
      {a + "," + entry("a", "U8", "[4]", "[4,8]"), "'a' appears twice"},
      {a + "," + entry("\\u0061", "U8", "[4]", "[4,8]"), "'a' appears twice"},
      {a + "," + entry("b", "U8", "[6]", "[2,8]"), "'b' overlaps 'a'"},
      {a + "," + entry("b", "U8", "[3]", "[5,8]"), "'b' follows a hole of 1 bytes"},
      {entry("a", "U8", "[4]", "[4,8]"), "follows a hole of 4 bytes"},
      {a, "4 bytes after its last tensor"},
      {entry("a", "F32", "[3]", "[0,8]"), "3 elements of F32"},
      {entry("a", "F4", "[17]", "[0,8]"), "17 elements of F4"},
      {entry("a", "U8", "[8]", "[8,0]"), "ends before it begins"},
      {entry("a", "U8", "[8]", "[0,4,8]"), "two data_offsets"},
      // Both of these wrap round to the right size in 64 bits.
      {entry("a", "U8", "[2305843009213693953,8]", "[0,8]"), "overflows"},
      {entry("a", "F32", "[4611686018427387906]", "[0,8]"), "overflows"},
      {entry("a", "U8", "[-8]", "[0,8]"), "whole numbers"},
      {entry("a", "U8", "[8.0]", "[0,8]"), "whole numbers"},
      {entry("a", "U8", "[[8]]", "[0,8]"), "whole numbers"},
      {entry("a", "U8", "8", "[0,8]"), "whole numbers"},
      {entry("a", "Q", "[8]", "[0,18446744073709551615]"), "whole numbers"},
      {R"("a":{"shape":[8],"data_offsets":[0,8]})", "has no dtype"},
      {R"("a":{"dtype":"F64","data_offsets":[0,8]})", "has no shape"},
      {R"("a":{"dtype":4})", "not text"},
      {R"("a":[])", "not a JSON object"},
      {R"("__metadata__":{"epoch":3})", "strings to strings"},
      {R"("a":{"extra":)" + std::string(100'000, '['), "nested more than"},
      {"\"\xff\":{}", "JSON is not valid"},
      {a + ",", "JSON is not valid"},
      {std::string("}\0", 2), "JSON is not valid"},
  };
  for (const auto& [members, fault] : cases) {
    SCOPED_TRACE(members.substr(0, 200));
    expect_refused(with_header(std::string("{").append(members).append("}"), "12345678"), fault);
  }
  expect_refused(with_header("[]"), "not a JSON object");
  expect_refused(bytes_of<uint64_t>({100'000'001}) + "{}", "allows 1 to 100000000");
}

TEST_F(Safetensors, OtherKindsOfFileAreNamedForWhatTheyAre) {
  expect_refused("", "it is empty");
  expect_refused(std::string("PK\3\4\0\0\0\0\0\0archive/data.pkl", 26), "zip file");
  expect_refused("\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20", "pickle");
  expect_refused("version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull");
  expect_refused("\n<!DOCTYPE html>\n<html>Sign in</html>", "HTML page");
  expect_refused(std::string("GGUF\3\0\0\0\0", 9), "GGUF file");
  expect_refused(std::string(4096, '\0'), "does not begin as safetensors");

  fs::remove(file);
  EXPECT_THAT(error_of(SafetensorsReader::open(file)), HasSubstr("does not exist"));
  ASSERT_EQ(mkfifo(file.c_str(), 0600), 0);
  EXPECT_THAT(error_of(SafetensorsReader::open(file)), HasSubstr("not a regular file"));
}

TEST_F(Safetensors, AHeaderWhoseLengthLooksLikeAPickleLoads) {
  std::string header = R"({"w":{"dtype":"U8","shape":[],"data_offsets":[0,1]}})";
  header.resize(0x0280, ' ');
  EXPECT_THAT(names(load(with_header(header, "x"))), ElementsAre("w"));
}

TEST_F(Safetensors, ADownloadCutAtAnyByteIsCalledCutOff) {
  const std::string whole = safetensors_bytes({floats("w", {1, 2, 3})});
  for (size_t size = 1; size < whole.size(); ++size) {
    expect_refused(whole.substr(0, size), "cut off");
  }
}

TEST_F(Safetensors, ARandomlyDamagedFileIsRefusedOrReadsWithinItself) {
  const int seed = GTEST_FLAG_GET(random_seed);
  SCOPED_TRACE(::testing::Message() << "--gtest_random_seed=" << seed);
  std::mt19937 random(seed);
  const std::string whole = safetensors_bytes({floats("a", {1, 2}), {"b", "F16", {2, 1}, "abcd"}});
  const std::string likely = "0123456789-[]{},:\"";
  write_file(file, whole);
  for (int round = 0; round < 1000; ++round) {
    std::string damaged = whole;
    damaged[random() % damaged.size()] =
        round % 2 == 0 ? likely[random() % likely.size()] : static_cast<char>(random());
    std::fstream(file) << damaged;
    const auto reader = SafetensorsReader::open(file);
    if (!reader.ok()) {
      ASSERT_THAT(error_of(reader), HasSubstr(file.string()));
      continue;
    }
    size_t bytes = 0;
    for (const auto& name : names(*reader))
      bytes += values<char>(*reader, name, DType::kByte).size();
    ASSERT_EQ(bytes, 12);
  }
}

TEST_F(Safetensors, TheIndexDecidesBetweenShards) {
  write_safetensors(folder / "1.safetensors", {floats("a", {1}), floats("b", {1})});
  write_safetensors(folder / "2.safetensors",
                    {floats("a", {2}), floats("b", {2}), floats("unlisted", {2})});
  write_safetensors_index(index, {{"a", "2.safetensors"}, {"b", "./1.safetensors"}});
  const auto reader = must(SafetensorsReader::open(index));
  EXPECT_THAT(names(reader), ElementsAre("a", "b"));
  EXPECT_THAT(values(reader, "a"), ElementsAre(2));
  EXPECT_THAT(values(reader, "b"), ElementsAre(1));
}

TEST_F(Safetensors, AnIndexCannotReachOutsideItsFolder) {
  write_safetensors(file, {floats("w", {1})});
  fs::create_directories(folder / "inner/deeper");
  for (const char* shard :
       {"../model.safetensors", "deeper/../../model.safetensors", file.c_str(), "", "..\\u0000"}) {
    write_safetensors_index(folder / "inner" / index.filename(), {{"w", shard}});
    EXPECT_THAT(error_of(SafetensorsReader::open(folder / "inner")),
                HasSubstr("not a file inside the index's folder"));
  }
}

TEST_F(Safetensors, EachFaultInAnIndexIsNamed) {
  write_safetensors(folder / "1.safetensors", {floats("a", {1})});
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"({"weight_map":{"a":"2.safetensors"}})", "2.safetensors': it does not exist"},
      {R"({"weight_map":{"b":"1.safetensors"}})", "'b' in '1.safetensors', which does not hold it"},
      {R"({"weight_map":{"a":"1.safetensors","a":"2.safetensors"}})", "'a' appears twice"},
      {R"({"weight_map":{"a":1}})", "not mapped to a file name"},
      {R"({"weight_map":["1.safetensors"]})", "no weight_map"},
      {R"({"model_type":"gpt2"})", "no weight_map"},
      {R"({"weight_map":{"a":"1.safe)", "JSON is not valid"},
      {"<html>404</html>", "HTML page"},
  };
  for (const auto& [json, fault] : cases) {
    write_file(index, json);
    EXPECT_THAT(folder_error(), AllOf(HasSubstr(index.string()), HasSubstr(fault)));
  }
}

TEST_F(Safetensors, AFolderGivesItsMostSpecificWeights) {
  EXPECT_THAT(folder_error(), HasSubstr("holds no .safetensors file"));
  write_file(folder / "pytorch_model.bin", "PK");
  EXPECT_THAT(folder_error(), HasSubstr("'pytorch_model.bin' is a pickle"));

  write_safetensors(folder / "1.safetensors", {floats("w", {1})});
  write_file(folder / "._1.safetensors", "resource fork");
  EXPECT_THAT(values(load_folder(), "w"), ElementsAre(1));
  write_safetensors(folder / "2.safetensors", {floats("w", {2})});
  EXPECT_THAT(folder_error(), HasSubstr("'1.safetensors' and '2.safetensors'; pass the one"));
  write_safetensors_index(folder / "other.safetensors.index.json", {{"w", "2.safetensors"}});
  EXPECT_THAT(values(load_folder(), "w"), ElementsAre(2));
  write_safetensors_index(index, {{"w", "1.safetensors"}});
  EXPECT_THAT(values(load_folder(), "w"), ElementsAre(1));
  write_safetensors(file, {floats("w", {3})});
  EXPECT_THAT(values(load_folder(), "w"), ElementsAre(3));  // as transformers chooses
}

TEST_F(Safetensors, AHuggingFaceSnapshotOfLinksLoads) {
  const fs::path snapshot = folder / "snapshots/main";
  fs::create_directories(snapshot);
  fs::create_directory(folder / "blobs");
  write_safetensors(folder / "blobs/aa", {floats("w", {5})});
  write_safetensors_index(folder / "blobs/bb", {{"w", "1.safetensors"}});
  fs::create_symlink("../../blobs/aa", snapshot / "1.safetensors");
  fs::create_symlink("../../blobs/bb", snapshot / index.filename());
  EXPECT_THAT(values(must(SafetensorsReader::open(snapshot)), "w"), ElementsAre(5));

  fs::remove(folder / "blobs/aa");
  EXPECT_THAT(error_of(SafetensorsReader::open(snapshot)),
              HasSubstr("a link to a file that is missing"));
}

}  // namespace
}  // namespace spillway::testing
