/* The two sums by which a choice of levels is judged. */
#pragma once

#include "vec/vec.h"

/* For fixed levels q, the sums of w*q*q and w*q*x give the error at any scale. */
typedef struct {
    vf qq, qx;
} moments;

INLINE moments select_moments(vi mask, moments a, moments b) {
    return (moments){vf_select(mask, a.qq, b.qq), vf_select(mask, a.qx, b.qx)};
}

INLINE moments with_levels_times(moments m, float factor) {
    return (moments){vf_scale(m.qq, factor * factor), vf_scale(m.qx, factor)};
}

INLINE vf best_scale(moments m) { return vf_ratio(m.qx, m.qq); }

/* The error less the sum of w*x*x, which no choice changes. */
INLINE vf loss_at(moments m, vf scale) {
    return vf_mul(scale, vf_sub(vf_mul(scale, m.qq), vf_add(m.qx, m.qx)));
}
