# The optional extension statecache.kernels.compiled. Without it, torch and numpy do its work.
cmake_minimum_required(VERSION 3.18...4.0)
project(statecache LANGUAGES NONE)

macro(skip_extension reason)
    message(WARNING "Installing statecache without its native engine: ${reason}.")
    return()
endmacro()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
    skip_extension("there is no C++ compiler")
endif()
enable_language(CXX)
if(WIN32 OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
    skip_extension("it needs GCC or Clang on a POSIX system")
endif()
# The build back end names the include folder unseen, and FindPython fails outright on an empty one.
if(NOT Python_INCLUDE_DIR OR EXISTS "${Python_INCLUDE_DIR}/Python.h")
    find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
endif()
if(NOT Python_Development.Module_FOUND)
    skip_extension("Python's headers are missing")
endif()

find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(sources src/statecache/kernels/cpp)
nanobind_add_module(compiled NOMINSIZE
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
