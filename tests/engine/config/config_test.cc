// Settings as people write them: in files, in variables and as text.

#include "core/machine.h"
#include "engine/config/setting_table.h"
#include "spillway/config_file.h"
#include "tests/engine/checkpoint/checkpoint_fixture.h"
#include "tests/io/sandbox.h"

namespace spillway::testing {
namespace {

using ::testing::HasSubstr;

class ConfigTest : public ::testing::Test {
 protected:
  absl::StatusOr<Config> load(const std::string& text) const {
    std::ofstream(file, std::ios::binary) << text;
    return load_config(file);
  }

  const ScratchDir dir;
  const std::filesystem::path file = dir.path() / "config.json";
};

TEST(ParseBytes, ReadsSizesAsPeopleTypeThem) {
  for (const auto& [text, bytes] : std::map<std::string, uint64_t>{{"8GiB", 8ULL << 30},
                                                                   {" 8 gb ", 8'000'000'000},
                                                                   {"1.5G", 3ULL << 29},
                                                                   {"1e9", 1'000'000'000},
                                                                   {"2.5E+3 kB", 2'500'000},
                                                                   {"512Mi", 512 << 20},
                                                                   {".5 TiB", 1ULL << 39},
                                                                   {"4096", 4096},
                                                                   {"0", 0},
                                                                   {"12 bytes", 12}}) {
    EXPECT_EQ(must(parse_bytes(text)).count(), bytes) << text;
  }
  for (const char* text : {"", "GiB", "-1G", "1,5G", "1,024", "8 GiBs", "0x10", "nan", "inf",
                           "1e999", "9000 PiB", "0.8", "1 2", "1G2", "80%"}) {
    EXPECT_THAT(error_of(parse_bytes(text)), HasSubstr("'" + std::string(text) + "' is"));
  }
}

TEST_F(ConfigTest, AFileMayHaveCommentsTrailingCommasAMarkAndCrlf) {
  const Config loaded = must(load(
      "\xEF\xBB\xBF// sizes\r\n{\r\n  \"host_budget\": \"8 GiB\", # a \"quote\r\n"
      "  \"spill_dirs\": [\"/a//b,]\", \"near#\\\"\", /* , */ ],\r\n  \"disk_budget\": 1e9,\r\n"
      "  \"thresholds\": {\"host\": {\"low\": \"50%\",}, \"prefetch_depth\": \"25%\"},\r\n"
      "  \"thresholds.lowest_tier.gradient\": \"Host\", \"threads\": null,\r\n} // end"));
  EXPECT_EQ(loaded.host_budget, Bytes::gib(8));
  EXPECT_THAT(loaded.spill_dirs, ::testing::ElementsAre("/a//b,]", dir.path() / "near#\""));
  EXPECT_EQ(loaded.disk_budget, Bytes(1'000'000'000));
  EXPECT_EQ(loaded.thresholds.host.low, 0.5);
  EXPECT_EQ(loaded.thresholds.prefetch_depth, Bytes::gib(2));
  EXPECT_EQ(loaded.thresholds.lowest_tier.gradient, Tier::kHost);
}

TEST_F(ConfigTest, EachMistakeIsNamed) {
  for (const auto& [text, message] : std::map<std::string, std::string>{
           {R"({"host_budgte": 1})", "did you mean 'host_budget'?"},
           {R"({"hostBudget": 1})", "did you mean 'host_budget'?"},
           {R"({"prefetch_depth": 1})", "did you mean 'thresholds.prefetch_depth'?"},
           {R"({"thresholds": {"host": {"hi": 1}}})", "did you mean 'thresholds.host.high'?"},
           {R"({"thresholds": 3})", "thresholds takes an object"},
           {R"({"threads": 1, "threads": 2})", "'threads' is given twice"},
           {R"({"threads": 1.5})", "threads: '1.5' is not a whole number"},
           {R"({"state": "fast"})", "one of exact, compact"},
           {R"({"host_budget": "120%"})", "from 0% to 100%"},
           {R"({"host_budget": [1]})", "takes one value"},
           {R"({"spill_dirs": [1]})", "a list of folders"},
           {"{\n\"threads\" 1}", "line 2"},
           {"{,}", "line 1"},
           {"{} /* open", "line 1"},
           {"[]", "must be an object"},
           {" \n", "empty"},
           {std::string("\xFF\xFE{\0}\0", 6), "UTF-16"},
           {std::string(200'000, '['), "line 1"}}) {
    EXPECT_THAT(error_of(load(text)),
                ::testing::AllOf(HasSubstr(file.string()), HasSubstr(message)));
  }
  EXPECT_THAT(error_of(load_config(dir.path() / "absent")), HasSubstr("No such file"));
}

TEST_F(ConfigTest, EverySettingComesBackFromJsonAndGoesBackToItsDefault) {
  Config config{Bytes::gib(1),
                Bytes(1'234'567'891),
                Bytes::mib(3),
                Bytes::gib(2048),
                Bytes(0),
                {"/a:b", "/c"},
                StateFormat::kCompact,
                true,
                {{0.25, 0.5},
                 Bytes(1),
                 Bytes(2),
                 Bytes(3),
                 {Tier::kHost, Tier::kHost, Tier::kHost, Tier::kHost}},
                false,
                Bytes::kib(5),
                Bytes::kib(64),
                IoBackend::kThreads,
                7,
                9,
                std::chrono::milliseconds(1500),
                "/t.json",
                3,
                false,
                true};
  const Config loaded = must(load(to_json(config)));
  for (const Setting& setting : all_settings()) {
    EXPECT_FALSE(setting.get(config).empty()) << setting.name;
    EXPECT_EQ(setting.get(loaded), setting.get(config)) << setting.name;
    EXPECT_THAT(file_text(SPILLWAY_SETTINGS_PAGE), HasSubstr("`" + setting.name + "`"));
    must(set_setting(config, setting.name, "auto"));
  }
  EXPECT_EQ(loaded.host_limit, Bytes(1'234'567'891));
  EXPECT_EQ(to_json(config), "{}\n");
}

TEST_F(ConfigTest, SharesAreOfTheMachine) {
  Config config{.spill_dirs = {dir.path()}};
  must(set_setting(config, "host_limit", "50%"));
  must(set_setting(config, "disk_budget", "10 %"));
  EXPECT_EQ(config.host_limit->count(), total_memory_bytes() / 2);
  EXPECT_NEAR(config.disk_budget->count(), std::filesystem::space(dir.path()).available / 10.0,
              1e9);
}

TEST_F(ConfigTest, VariablesOverrideTheFileAndBothOverrideTheCode) {
  must(load(R"({"host_budget": "2MiB", "threads": 3})"));
  in_child([&] {
    setenv("SPILLWAY_CONFIG", file.c_str(), 1);
    setenv("SPILLWAY_HOST_BUDGET", "4MiB", 1);
    setenv("SPILLWAY_PREFETCH_DEPTH", "1MiB", 1);
    setenv("SPILLWAY_STATE", "", 1);
    const Config code{
        .host_budget = Bytes::mib(1), .spill_dirs = {dir.path()}, .queue_depth = 5, .threads = 1};
    Config used;
    EXPECT_EQ(notices_of([&] { used = must(Store::create(code)).config(); }),
              "spillway: SPILLWAY_PREFETCH_DEPTH is ignored; did you mean "
              "SPILLWAY_THRESHOLDS_PREFETCH_DEPTH?\n");
    EXPECT_EQ(used.host_budget, Bytes::mib(4));
    EXPECT_EQ(used.threads, 3);
    EXPECT_EQ(used.queue_depth, 5);
    setenv("SPILLWAY_SPILL_DIRS", "/a:/b", 1);
    EXPECT_THAT(must(with_environment()).spill_dirs, ::testing::ElementsAre("/a", "/b"));
    setenv("SPILLWAY_IO_TIMEOUT", "soon", 1);
    EXPECT_THAT(error_of(Store::create(code)),
                HasSubstr("SPILLWAY_IO_TIMEOUT: 'soon' is not a time"));
  });
}

TEST_F(ConfigTest, ATraceKeepsItsLastEventsAndIsWrittenWhenTheProcessExits) {
  Config config = config_in(dir, Bytes::mib(1));
  config.trace = dir.path() / "absent" / "trace.json";
  EXPECT_THAT(error_of(Store::create(config)), HasSubstr("cannot write the trace"));
  config.trace = dir.path() / "trace.json";
  in_child([&] {
    const auto components = must(engine::Components::create(config, nullptr));
    Engine engine(components);
    const Store second = must(Store::create(config));
    TraceLog& log = *components->store->trace();
    for (size_t i = 0; i < TraceLog::kMostEvents + 5; ++i) {
      log.span("compute", i < 5 ? "early" : "", log.start(), log.start());
    }
    (void)must(engine.lease(must(engine.add({std::string(999, 'x'), DType::kByte, 1}))));
    std::exit(0);
  });
  const std::string text = file_text(config.trace);
  EXPECT_EQ(text.find("early"), std::string::npos);
  EXPECT_NE(text.find('"' + std::string(200, 'x') + "...\""), std::string::npos);
  EXPECT_LT(text.size(), 10 << 20);
  EXPECT_TRUE(std::filesystem::exists(dir.path() / "trace.2.json"));
}

}  // namespace
}  // namespace spillway::testing
