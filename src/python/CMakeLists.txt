find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS *.cpp)
# STABLE_ABI takes effect from Python 3.12. NOMINSIZE, because host time counts for more than size.
nanobind_add_module(_C STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN brickwork ${binding_sources})
target_link_libraries(_C PRIVATE brickwork brickwork_options)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # Keeps the static CUDA runtime apart from the one that PyTorch loads.
  target_link_options(_C PRIVATE LINKER:--exclude-libs,ALL)
endif()
# Only wheels ask for this component.
install(TARGETS _C LIBRARY DESTINATION brickwork COMPONENT python EXCLUDE_FROM_ALL)
