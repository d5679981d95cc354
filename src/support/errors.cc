#include "warmalloc/errors.h"

namespace warmalloc {

Error::Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
Error::~Error() = default;

OutOfMemory::OutOfMemory(const Details& details, const std::string& message)
    : details_(details), message_(std::make_shared<const std::string>(message)) {}
OutOfMemory::~OutOfMemory() = default;

}  // namespace warmalloc
