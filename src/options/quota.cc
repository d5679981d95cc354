#include "options/quota.h"

#include <string>

namespace warmalloc::internal {
namespace {

constexpr const char* kLimitFlag = "FLAGS_gpu_memory_limit_mb";
constexpr std::string_view kQuota = "CUDA_DEVICE_MEMORY_LIMIT";
constexpr std::string_view kDeviceQuotaPrefix = "CUDA_DEVICE_MEMORY_LIMIT_";

}  // namespace

bool is_quota_variable(std::string_view name) {
  if (!name.starts_with(kDeviceQuotaPrefix)) return name == kQuota;
  name.remove_prefix(kDeviceQuotaPrefix.size());
  return !name.empty() && name.find_first_not_of("0123456789") == std::string_view::npos;
}

std::optional<Decision<std::size_t>> select_limit(const Flags& flags, int device) {
  std::optional<Decision<std::size_t>> smallest;
  const auto consider = [&]<Syntax S>(S /*syntax*/, const std::string& name) {
    const std::size_t limit = read_flag<S>(flags, name).value_or(0);
    if (limit != 0 && (!smallest || limit < smallest->value)) smallest = {limit, name};
  };
  consider(syntax::Mebibytes{}, kLimitFlag);
  consider(QuotaSize{}, std::string(kDeviceQuotaPrefix) + std::to_string(device));
  consider(QuotaSize{}, std::string(kQuota));
  return smallest;
}

}  // namespace warmalloc::internal
