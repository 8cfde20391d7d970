cmake_minimum_required(VERSION 3.25)
project(brickwork VERSION 0.1.0 LANGUAGES CXX)

set(BRICKWORK_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF or AUTO")
option(BRICKWORK_PYTHON "Build the Python module" OFF)
option(BRICKWORK_TESTS "Build the C++ tests" ${PROJECT_IS_TOP_LEVEL})
option(BRICKWORK_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(BRICKWORK_CCACHE ccache)
if(BRICKWORK_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${BRICKWORK_CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${BRICKWORK_CCACHE})
endif()

find_package(OpenMP REQUIRED COMPONENTS CXX)
include(cmake/DetectCuda.cmake)

# What every target built from src/ shares.
add_library(brickwork_options INTERFACE)
target_include_directories(brickwork_options INTERFACE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_compile_options(brickwork_options INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers $<$<BOOL:${BRICKWORK_WERROR}>:-Werror>>)

file(GLOB brickwork_sources CONFIGURE_DEPENDS src/core/*.cpp src/ops/*.cpp)
add_library(brickwork STATIC ${brickwork_sources})
add_library(brickwork::brickwork ALIAS brickwork)
target_include_directories(brickwork PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(brickwork PUBLIC cxx_std_20)
target_link_libraries(brickwork PRIVATE $<BUILD_INTERFACE:brickwork_options> OpenMP::OpenMP_CXX)
set_property(SOURCE ${brickwork_sources} PROPERTY COMPILE_DEFINITIONS
  BRICKWORK_WITH_CUDA=$<BOOL:${BRICKWORK_WITH_CUDA}> BRICKWORK_VERSION="${PROJECT_VERSION}")

add_subdirectory(src/cpu)
if(BRICKWORK_WITH_CUDA)
  add_subdirectory(src/cuda)
endif()
if(BRICKWORK_PYTHON)
  add_subdirectory(src/python)
endif()
if(BRICKWORK_TESTS)
  enable_testing()
  include(cmake/ObtainGoogleTest.cmake)
  add_subdirectory(tests/cpp)
endif()
