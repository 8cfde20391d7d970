find_package(CUDAToolkit REQUIRED)
include(${PROJECT_SOURCE_DIR}/cmake/FindCutlass.cmake)

function(brickwork_cuda_objects name architectures)
  add_library(${name} OBJECT ${ARGN})
  set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES "${architectures}" CUDA_STANDARD 20)
  target_link_libraries(${name} PRIVATE brickwork_options CUDA::toolkit)
  target_include_directories(${name} SYSTEM PRIVATE ${CUTLASS_INCLUDE_DIR})
  target_compile_definitions(${name} PRIVATE BRICKWORK_WITH_SM90=$<BOOL:${BRICKWORK_WITH_SM90}>)
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr
    $<$<BOOL:${BRICKWORK_WERROR}>:--Werror=all-warnings>>)
  target_sources(brickwork PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

# Writes one small file that instantiates `declaration` from `header`, so that kernels compile in parallel.
function(brickwork_instance list name header declaration)
  set(path ${CMAKE_CURRENT_BINARY_DIR}/instances/${name}.cu)
  file(CONFIGURE OUTPUT ${path} @ONLY CONTENT
       "#include \"@header@\"\nnamespace brickwork::cuda {\ntemplate @declaration@;\n}\n")
  set(${list} ${${list}} ${path} PARENT_SCOPE)
endfunction()

file(GLOB portable_sources CONFIGURE_DEPENDS *.cpp common/*.cpp common/*.cu sm80/*.cpp sm80/*.cu)
foreach(math Float16 BFloat16 Tf32 Float32 Float64)
  brickwork_instance(portable_sources sm80_product_${math} cuda/sm80/product_kernel.cuh
    "void sm80::launch_product<sm80::Precision::k${math}>(const Queue&, const sm80::ProductParams&)")
  brickwork_instance(portable_sources sm80_attention_${math} cuda/sm80/attention_kernel.cuh
    "void sm80::launch_attention<sm80::Precision::k${math}>(const Queue&, Pass, const sm80::AttentionParams&)")
  if(NOT math STREQUAL Float64)
    brickwork_instance(portable_sources sm80_warp_product_${math} cuda/sm80/warp_product_kernel.cuh
      "void sm80::launch_warp_product<sm80::Precision::k${math}>(const Queue&, const sm80::WarpProductParams&)")
  endif()
endforeach()
foreach(dtype Float16 BFloat16)
  brickwork_instance(portable_sources sm80_direct_product_${dtype} cuda/sm80/direct_product_kernel.cuh
    "void sm80::launch_direct_product<DType::k${dtype}>(const Queue&, const sm80::DirectProductParams&)")
endforeach()
brickwork_cuda_objects(brickwork_cuda "${BRICKWORK_CUDA_ARCHITECTURES}" ${portable_sources})

if(BRICKWORK_WITH_SM90)
  file(GLOB sm90_sources CONFIGURE_DEPENDS sm90/*.cpp sm90/*.cu)
  foreach(dtype Float16 BFloat16)
    foreach(tiles lines panels regions strips)
      brickwork_instance(sm90_sources sm90_${tiles}_${dtype} cuda/sm90/product_${tiles}.cuh
        "void sm90::launch_${tiles}<DType::k${dtype}>(const Queue&, const sm90::ProductParams&)")
    endforeach()
    brickwork_instance(sm90_sources sm90_shallow_${dtype} cuda/sm90/shallow_kernel.cuh
      "void sm90::launch_shallow<DType::k${dtype}>(const Queue&, const sm90::ShallowParams&)")
    foreach(dim 64 128 256)
      brickwork_instance(sm90_sources sm90_attention_${dtype}_${dim} cuda/sm90/attention_kernel.cuh
        "void sm90::launch_attention<DType::k${dtype}, ${dim}>(const Queue&, Pass, const sm90::AttentionParams&)")
    endforeach()
    foreach(dim 64 128)
      brickwork_instance(sm90_sources sm90_only_pass_${dtype}_${dim} cuda/sm90/attention_kernel.cuh
        "void sm90::launch_only_pass<DType::k${dtype}, ${dim}>(const Queue&, const sm90::AttentionParams&)")
    endforeach()
  endforeach()
  brickwork_cuda_objects(brickwork_sm90 90a-real ${sm90_sources})
endif()

target_link_libraries(brickwork PRIVATE CUDA::cudart_static)
