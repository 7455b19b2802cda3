# The extension statecache.kernels.compiled. Without it, only the extra `torch` can run a model.
cmake_minimum_required(VERSION 3.18...4.0)
project(statecache LANGUAGES NONE)

option(REQUIRE_KERNELS "Fail if the C++ kernels cannot be built" OFF)

macro(skip_extension reason remedy)
    set(problem "statecache's C++ kernels cannot be built, because ${reason}. ${remedy}.")
    if(REQUIRE_KERNELS)
        message(FATAL_ERROR "${problem}")
    endif()
    message(WARNING "${problem} Until then, running a model needs the extra `torch`, and is slow.")
    return()
endmacro()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
    unset(CMAKE_CXX_COMPILER CACHE) # so that the next build looks again
    skip_extension("there is no C++ compiler" "Install g++ or clang++, then install statecache again")
endif()
enable_language(CXX)
if(WIN32 OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
    skip_extension("they need GCC or Clang on a POSIX system" "Build them with one of those")
endif()
# The build back end names the include folder unseen, and FindPython fails outright on an empty one.
if(NOT Python_INCLUDE_DIR OR EXISTS "${Python_INCLUDE_DIR}/Python.h")
    find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
endif()
if(NOT Python_Development.Module_FOUND)
    skip_extension("Python's headers are missing" "Install python3-dev, then install statecache again")
endif()

find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(sources src/statecache/kernels/cpp)
# Split mode is the only way to the stable ABI of Python 3.11. No -march flag: each file names its
# own instruction set, and the import picks the best one that the processor has.
nanobind_add_module(compiled NOMINSIZE BACKEND_MODULE nanobind_backend
    ${sources}/bindings.cpp
    ${sources}/pool.cpp
    ${sources}/avx2.cpp
    ${sources}/avx512.cpp
    ${sources}/neon.cpp
    ${sources}/portable.cpp
    ${sources}/vnni.cpp
)
target_compile_features(compiled PRIVATE cxx_std_17)
# The kernels unroll and fuse by hand; -O3 would only multiply the code for ragged edges.
target_compile_options(compiled PRIVATE
    -O2 -fno-fast-math -ffp-contract=off -fno-math-errno -Wall -Wextra
)
target_link_libraries(compiled PRIVATE Threads::Threads)
install(TARGETS compiled LIBRARY DESTINATION statecache/kernels)
