#include "support/log.h"

#include <pthread.h>

#include <cstdio>
#include <memory>
#include <mutex>

#include "warmalloc/c_api.h"
#include "warmalloc/log.h"

namespace warmalloc {
namespace {

static_assert(WARMALLOC_LOG_ERROR == static_cast<int>(LogLevel::error));
static_assert(WARMALLOC_LOG_WARNING == static_cast<int>(LogLevel::warning));
static_assert(WARMALLOC_LOG_INFO == static_cast<int>(LogLevel::info));
static_assert(WARMALLOC_LOG_DEBUG == static_cast<int>(LogLevel::debug));

// Never destroyed, since static destructors may still free blocks, and so log.
struct Sink {
  // A forked child lacks the thread that may have held the mutex.
  Sink() {
    pthread_atfork(nullptr, nullptr, [] { std::construct_at(&get().mutex); });
  }
  ~Sink() {}  // NOLINT(modernize-use-equals-default): the union keeps the handler.

  static Sink& get() {
    static Sink sink;
    return sink;
  }

  std::mutex mutex;
  union {
    LogHandler handler{};
  };
};

bool send_to_handler(LogLevel level, const char* message) noexcept try {
  Sink& sink = Sink::get();
  const std::lock_guard lock(sink.mutex);
  if (!sink.handler) return false;
  sink.handler(level, message);
  return true;
} catch (...) {
  return false;
}

const char* prefix(LogLevel level) {
  if (level == LogLevel::error) return "warmalloc: error: ";
  return level == LogLevel::warning ? "warmalloc: warning: " : "warmalloc: ";
}

}  // namespace

void set_log_handler(LogHandler handler) noexcept {
  Sink& sink = Sink::get();
  const std::lock_guard lock(sink.mutex);
  sink.handler.swap(handler);
}

void internal::Log::send(LogLevel level, const char* message) noexcept {
  if (!send_to_handler(level, message)) std::fprintf(stderr, "%s%s\n", prefix(level), message);
}

}  // namespace warmalloc

void warmalloc_set_log_handler(warmalloc_log_handler handler, void* context) {
  const auto forward = [handler, context](warmalloc::LogLevel level, const char* message) {
    handler(static_cast<int>(level), message, context);
  };
  warmalloc::set_log_handler(handler != nullptr ? warmalloc::LogHandler(forward) : nullptr);
}

int warmalloc_version() { return WARMALLOC_VERSION; }
