# Sets CUTLASS_INCLUDE_DIR, from an installed copy or from NVIDIA's nvidia-cutlass wheel.

if(NOT CUTLASS_INCLUDE_DIR)
  if(NOT Python_EXECUTABLE)
    find_package(Python COMPONENTS Interpreter QUIET)
  endif()
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "import importlib.util as u; print(u.find_spec('cutlass_library').submodule_search_locations[0])"
    OUTPUT_VARIABLE wheel_dir OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  # Not cached: an isolated build installs the wheel in another place each time.
  find_path(found_dir cute/arch/mma_sm90_gmma.hpp HINTS ${wheel_dir}/source/include ENV CUTLASS_PATH
            PATH_SUFFIXES include NO_CACHE)
  set(CUTLASS_INCLUDE_DIR ${found_dir})
endif()
if(NOT CUTLASS_INCLUDE_DIR)
  message(FATAL_ERROR "The CUDA kernels need the CUTLASS headers: run `pip install nvidia-cutlass`, set "
                      "CUTLASS_INCLUDE_DIR, or build for the CPU alone with -DBRICKWORK_CUDA=OFF")
endif()
