#pragma once

inline float squared_relu_of(float x) { return x <= 0 ? 0 : x * x; }
