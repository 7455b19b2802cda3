// Checking the arrays that Python hands over.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <stdexcept>
#include <string>
#include <vector>

#include "arrays.h"

namespace statecache {

namespace nb = nanobind;

template <class T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;
using Shape = std::vector<Index>;

inline void require(bool holds, const char* complaint) {
    if (!holds) throw std::invalid_argument(complaint);
}

inline std::string describe(const Shape& shape) {
    std::string sizes;
    for (Index size : shape) sizes += (sizes.empty() ? "" : ", ") + std::to_string(size);
    return "(" + sizes + ")";
}

template <class Any>
Shape shape_of(const Any& array) {
    return {array.shape_ptr(), array.shape_ptr() + array.ndim()};
}

template <class T>
T* checked(const Array<T>& array, const std::string& name, const Shape& shape) {
    if (shape_of(array) != shape) {
        throw std::invalid_argument(name + " has shape " + describe(shape_of(array)) + ", not " +
                                    describe(shape));
    }
    if (reinterpret_cast<std::uintptr_t>(array.data()) % alignof(T)) {
        throw std::invalid_argument(name + " is not aligned");
    }
    return array.data();
}

}  // namespace statecache
