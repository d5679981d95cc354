// Keeps the files that are written from stat_table.h current. With WARMALLOC_UPDATE_DOCS set, it writes them.
#include "warmalloc/stats.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

namespace warmalloc {
namespace {

// A field's type and default in Python.
std::string annotation(std::uint64_t value) { return "int = " + std::to_string(value); }
std::string annotation(double value) { return "float = " + testing::PrintToString(value) + ".0"; }
std::string annotation(bool value) { return value ? "bool = True" : "bool = False"; }
std::string annotation(const std::string& value) { return "str = \"" + value + '"'; }
std::string annotation(Strategy value) { return std::string("Strategy = \"") + to_string(value) + '"'; }
std::string annotation(Phase value) { return std::string("Phase = \"") + to_string(value) + '"'; }

struct Row {
  std::string member;
  std::string annotation;
  std::string description;
};

std::vector<Row> rows() {
  const Stats stats;
#define WARMALLOC_STAT_ROW(type, member, initial, description) {#member, annotation(stats.member), description},
  return {WARMALLOC_STAT_TABLE(WARMALLOC_STAT_ROW)};
#undef WARMALLOC_STAT_ROW
}

// The file has `ending` after `marker`.
void expect_ending(const std::string& file, const std::string& marker, const std::string& ending) {
  const std::string path = WARMALLOC_SOURCE_DIR "/" + file;
  std::stringstream stream;
  stream << std::ifstream(path).rdbuf();
  const std::string text = stream.str();
  ASSERT_NE(text.find(marker), std::string::npos) << file;
  const std::size_t start = text.find(marker) + marker.size();

  if (std::getenv("WARMALLOC_UPDATE_DOCS") != nullptr) {
    std::ofstream(path) << text.substr(0, start) << ending;
    return;
  }
  EXPECT_EQ(text.substr(start), ending) << "Run `make docs`.";
}

TEST(StatTable, ThePageIsCurrent) {
  std::string table = "|---|---|\n";
  for (const Row& row : rows()) table += "| `" + row.member + "` | " + row.description + " |\n";
  expect_ending("docs/statistics.md", "| Member of `Stats` | Meaning |\n", table);
}

TEST(StatTable, ThePythonRecordIsCurrent) {
  std::string fields;
  for (const Row& row : rows()) {
    fields += "    " + row.member + ": " + row.annotation + "\n    \"\"\"" + row.description + "\"\"\"\n";
  }
  expect_ending("python/warmalloc/_stats.py", "stat_table.h.\n", fields);
}

}  // namespace
}  // namespace warmalloc
