// The whole public C++ API.
#pragma once

#include "brickwork/attention.h"
#include "brickwork/block_view.h"
#include "brickwork/context.h"
#include "brickwork/errors.h"
#include "brickwork/indexed.h"
#include "brickwork/kernels.h"
#include "brickwork/layout.h"
#include "brickwork/ops.h"
#include "brickwork/pattern.h"
#include "brickwork/rearrange.h"
#include "brickwork/tensor.h"
#include "brickwork/types.h"
