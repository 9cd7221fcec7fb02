// Plans as text: in prose for people, and as `name=value` fields for the tuning tools.
#pragma once

#include <iosfwd>
#include <string>
#include <string_view>

#include "plan/plan.h"

namespace gemmsmith::plan {

std::ostream& operator<<(std::ostream& out, const Request& request);
std::ostream& operator<<(std::ostream& out, const Plan& plan);

// Such as "wide 256x128, pairs share a".
std::string headline_of(const Plan& plan);

std::string fields_of(const Plan& plan);

// The plan that the fields describe. Those of the choice that are left out keep their defaults, and the others are
// derived as the planner would. Throws Error if it cannot run the request.
Plan plan_from_fields(std::string_view fields, const Request& request, const Gpu& gpu);

}  // namespace gemmsmith::plan
