// `hostverbs link`.
#pragma once

#include "arguments.hpp"

namespace hv::cli {

int link_main(Arguments& arguments);

}  // namespace hv::cli
