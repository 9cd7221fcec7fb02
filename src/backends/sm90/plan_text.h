// Plans as text: in prose for people, and as `name=value` fields for the tuning tools.
#pragma once

#include <iosfwd>
#include <string>
#include <string_view>

#include "backends/sm90/plan.h"

namespace gemmsmith::plan {

std::ostream& operator<<(std::ostream& out, const Request& request);
std::ostream& operator<<(std::ostream& out, const Plan& plan);

// Such as "wide 256x128, pairs share a".
std::string headline_of(const Plan& plan);

std::string fields_of(const Request& request);
std::string fields_of(const Choice& choice);

Request request_from_fields(std::string_view fields);
Choice choice_from_fields(std::string_view fields);

// The plan for a choice's fields, which may also override what the planner derives, such as `stages`.
// Throws Error if it cannot run the request.
Plan plan_from_fields(std::string_view fields, const Request& request, const Gpu& gpu);

}  // namespace gemmsmith::plan
