// Every kernel, for an instruction set to include once it has defined its primitives.
#pragma once

#include "columns.h"
#include "forward.h"
#include "keys.h"
#include "states.h"

namespace statecache {
namespace {

// constexpr, so that loading the module runs no instruction that the processor may lack.
constexpr Kernels all_kernels(const char* instruction_set) {
    return {instruction_set, forward,   quantize,   mix,    mix_halves,         to_columns,
            add_columns,     to_planes, mix_planes, rotate, attention_by_region};
}

}  // namespace
}  // namespace statecache
