// `hostverbs cluster` and `hostverbs exec`.
#pragma once

#include "arguments.hpp"

namespace hv::cli {

int cluster_main(Arguments& arguments);
int exec_main(Arguments& arguments);

}  // namespace hv::cli
