// Marks what libwarmalloc exports. Everything else is hidden.
#pragma once

#define WARMALLOC_API __attribute__((visibility("default")))
