# Decides whether CUDA is built and for which GPUs. Sets BRICKWORK_WITH_CUDA, BRICKWORK_WITH_SM90 and
# BRICKWORK_CUDA_ARCHITECTURES, the targets of every kernel outside the sm90 tier.

set(BRICKWORK_WITH_CUDA OFF)
if(NOT BRICKWORK_CUDA)
  return()
endif()

set(wanted "$ENV{CUDAARCHS}")
if(NOT wanted)
  set(wanted "$ENV{TORCH_CUDA_ARCH_LIST}")
endif()
set(requested "${wanted}")
if(NOT wanted OR wanted STREQUAL "native")
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE wanted RESULT_VARIABLE no_gpu ERROR_QUIET)
  if(no_gpu)
    set(wanted "")
  endif()
endif()

# "8.0;9.0+PTX", "80-real 90a" and "Ampere;Hopper" all become 80;90.
string(REPLACE "Ampere" "80" wanted "${wanted}")
string(REPLACE "Ada" "89" wanted "${wanted}")
string(REPLACE "Hopper" "90" wanted "${wanted}")
string(REPLACE "." "" wanted "${wanted}")
string(REGEX MATCHALL "[0-9]+" capabilities "${wanted}")
list(FILTER capabilities EXCLUDE REGEX "^[1-7].$")
if(NOT capabilities)
  if(BRICKWORK_CUDA STREQUAL "AUTO" AND NOT requested)
    message(STATUS "brickwork: CPU only (no GPU from Ampere on; TORCH_CUDA_ARCH_LIST and CUDAARCHS are unset)")
    return()
  endif()
  set(capabilities 80 90)
endif()

find_program(CMAKE_CUDA_COMPILER NAMES $ENV{CUDACXX} nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH
             PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(NOT CMAKE_CUDA_COMPILER)
  if(NOT BRICKWORK_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "BRICKWORK_CUDA is ${BRICKWORK_CUDA}, but nvcc was not found")
  endif()
  message(STATUS "brickwork: CPU only (nvcc was not found)")
  return()
endif()

list(REMOVE_DUPLICATES capabilities)
list(SORT capabilities COMPARE NATURAL)
list(GET capabilities 0 oldest)
list(TRANSFORM capabilities APPEND "-real" OUTPUT_VARIABLE BRICKWORK_CUDA_ARCHITECTURES)
# PTX serves the GPUs that have no machine code here.
list(APPEND BRICKWORK_CUDA_ARCHITECTURES ${oldest}-virtual)
set(BRICKWORK_WITH_SM90 OFF)
if(90 IN_LIST capabilities)
  set(BRICKWORK_WITH_SM90 ON)
endif()

set(CMAKE_CUDA_ARCHITECTURES ${BRICKWORK_CUDA_ARCHITECTURES})
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
if(CMAKE_VERSION VERSION_LESS 3.25.2)
  # Debian 12's CMake does not know nvcc's flag for C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
set(BRICKWORK_WITH_CUDA ON)
message(STATUS "brickwork: CUDA for ${BRICKWORK_CUDA_ARCHITECTURES}; sm90 tier ${BRICKWORK_WITH_SM90}")
