/* Every tuned constant of the searches. The NumPy reference reads these through the extension, and
 * `python -m benchmarks.tune` finds them again. ggmlq.h says what each field means. */
#include "backend.h"

/* clang-format off */
static const ggmlq_tuning q4_0 = {
    .emphasis = 0.3f, .emphasis_with_importance = 0.05f,
    .efforts[GGMLQ_FAST] = {
        .peaks = {.count = 2, .first = -8, .step = -0.8f},
        .opposite_peaks = {.count = 1, .first = 7}},
    .efforts[GGMLQ_NORMAL] = {
        .peaks = {.count = 7, .first = -7.2f, .step = -0.5f},
        .opposite_peaks = {.count = 2, .first = 6.4f, .step = 0.8f},
        .refits = 1},
    .efforts[GGMLQ_BEST] = {
        .peaks = {.count = 28, .first = -6, .step = -0.2f},
        .opposite_peaks = {.count = 16, .first = 5.5f, .step = 0.2f},
        .refits = 2},
};

static const ggmlq_tuning q5_0 = {
    .emphasis = 0.3f, .emphasis_with_importance = 0.05f,
    .efforts[GGMLQ_FAST] = {
        .peaks = {.count = 3, .first = -15, .step = -0.95f}},
    .efforts[GGMLQ_NORMAL] = {
        .peaks = {.count = 9, .first = -13, .step = -0.65f},
        .opposite_peaks = {.count = 1, .first = 15.2f}},
    .efforts[GGMLQ_BEST] = {
        .peaks = {.count = 32, .first = -11.6f, .step = -0.22f},
        .opposite_peaks = {.count = 12, .first = 12.6f, .step = 0.3f},
        .refits = 2},
};

static const ggmlq_tuning q3_k = {
    .emphasis = 0.8f, .emphasis_with_importance = 0.05f,
    .efforts[GGMLQ_FAST] = {
        .peaks = {.count = 3, .first = -3.9f, .step = -0.6f},
        .opposite_peaks = {.count = 1, .first = 3.2f},
        .top_multipliers = {.count = 1, .first = -32}},
    .efforts[GGMLQ_NORMAL] = {
        .peaks = {.count = 6, .first = -3.5f, .step = -0.5f},
        .opposite_peaks = {.count = 3, .first = 2.9f, .step = 0.7f},
        .top_multipliers = {.count = 4, .first = -32.7f, .step = 0.9f},
        .refits = 1},
    .efforts[GGMLQ_BEST] = {
        .peaks = {.count = 16, .first = -2.8f, .step = -0.24f},
        .opposite_peaks = {.count = 10, .first = 2.4f, .step = 0.3f},
        .top_multipliers = {.count = 16, .first = -33, .step = 0.3f},
        .refits = 2, .rungs = 3},
    .efforts[GGMLQ_THOROUGH] = {
        .peaks = {.count = 11, .first = -3, .step = -0.33f},
        .opposite_peaks = {.count = 7, .first = 2.5f, .step = 0.4f},
        .top_multipliers = {.count = 10, .first = -33, .step = 0.45f},
        .refits = 2, .rungs = 3},
};

static const ggmlq_tuning q6_k = {
    .emphasis = 2, .emphasis_with_importance = 0.1f,
    .efforts[GGMLQ_FAST] = {
        .peaks = {.count = 3, .first = -31, .step = -0.75f},
        .top_multipliers = {.count = 1, .first = -128}},
    .efforts[GGMLQ_NORMAL] = {
        .peaks = {.count = 7, .first = -27.07f, .step = -1},
        .top_multipliers = {.count = 4, .first = -128, .step = 1}},
    .efforts[GGMLQ_BEST] = {
        .peaks = {.count = 40, .first = -22, .step = -0.28f},
        .opposite_peaks = {.count = 4, .first = 29.5f, .step = 0.6f},
        .top_multipliers = {.count = 16, .first = -128, .step = 0.6f},
        .refits = 1, .rungs = 3},
    .efforts[GGMLQ_THOROUGH] = {
        .peaks = {.count = 14, .first = -25.5f, .step = -0.56f},
        .top_multipliers = {.count = 6, .first = -128, .step = 1}},
};

static const ggmlq_tuning iq4 = {
    .emphasis = 0.3f, .emphasis_with_importance = 0.1f,
    .efforts[GGMLQ_FAST] = {
        .peaks = {.count = 4, .first = -108, .step = -10},
        .opposite_peaks = {.count = 3, .first = 104, .step = 12},
        .top_multipliers = {.count = 1, .first = -32}},
    .efforts[GGMLQ_NORMAL] = {
        .peaks = {.count = 8, .first = -100, .step = -6.5f},
        .opposite_peaks = {.count = 6, .first = 96, .step = 7.5f},
        .top_multipliers = {.count = 6, .first = -32, .step = 0.5f},
        .refits = 1, .rungs = 2},
    .efforts[GGMLQ_BEST] = {
        .peaks = {.count = 48, .first = -78, .step = -1.8f},
        .opposite_peaks = {.count = 40, .first = 76, .step = 2},
        .top_multipliers = {.count = 32, .first = -33, .step = 0.2f},
        .refits = 2, .rungs = 4},
};

static const ggmlq_tuning q4_1 = {
    .emphasis = 0.3f, .emphasis_with_importance = 0.05f,
    .efforts[GGMLQ_FAST] = {
        .widths = {.count = 2, .first = 14.2f, .step = 1.4f},
        .shifts = {.count = 2, .first = -0.23f, .step = 0.46f},
        .refits = 1},
    .efforts[GGMLQ_NORMAL] = {
        .widths = {.count = 5, .first = 13.2f, .step = 0.85f},
        .shifts = {.count = 3, .first = -0.33f, .step = 0.33f},
        .refits = 1},
    .efforts[GGMLQ_BEST] = {
        .widths = {.count = 17, .first = 11.8f, .step = 0.35f},
        .shifts = {.count = 7, .first = -0.66f, .step = 0.22f},
        .refits = 2},
};

static const ggmlq_tuning q5_1 = {
    .emphasis = 0.3f, .emphasis_with_importance = 0.05f,
    .efforts[GGMLQ_FAST] = {
        .widths = {.count = 2, .first = 29.7f, .step = 1.5f},
        .shifts = {.count = 2, .first = -0.23f, .step = 0.46f},
        .refits = 1},
    .efforts[GGMLQ_NORMAL] = {
        .widths = {.count = 5, .first = 27.6f, .step = 1},
        .shifts = {.count = 3, .first = -0.33f, .step = 0.33f}},
    .efforts[GGMLQ_BEST] = {
        .widths = {.count = 23, .first = 25.4f, .step = 0.35f},
        .shifts = {.count = 5, .first = -0.44f, .step = 0.22f},
        .refits = 2},
};

static const ggmlq_tuning q2_k = {
    .emphasis = 1, .emphasis_with_importance = 0.1f,
    .efforts[GGMLQ_FAST] = {
        .widths = {.count = 1, .first = 3.4f},
        .shifts = {.count = 2, .first = -0.22f, .step = 0.44f},
        .top_margins = {.count = 1, .first = -0.2f}},
    .efforts[GGMLQ_NORMAL] = {
        .widths = {.count = 2, .first = 2.9f, .step = 1.1f},
        .shifts = {.count = 2, .first = -0.23f, .step = 0.46f},
        .top_margins = {.count = 3, .first = -0.4f, .step = 0.5f},
        .refits = 1},
    .efforts[GGMLQ_BEST] = {
        .widths = {.count = 9, .first = 2.2f, .step = 0.35f},
        .shifts = {.count = 5, .first = -0.5f, .step = 0.25f},
        .top_margins = {.count = 10, .first = -1, .step = 0.3f},
        .refits = 2, .neighbours = 10},
    .efforts[GGMLQ_THOROUGH] = {
        .widths = {.count = 4, .first = 2.6f, .step = 0.75f},
        .shifts = {.count = 3, .first = -0.3f, .step = 0.3f},
        .top_margins = {.count = 6, .first = -0.6f, .step = 0.4f},
        .refits = 1, .neighbours = 6},
};

static const ggmlq_tuning q4_k = {
    .emphasis = 0.4f, .emphasis_with_importance = 0.1f,
    .efforts[GGMLQ_FAST] = {
        .widths = {.count = 2, .first = 14.2f, .step = 1.3f},
        .shifts = {.count = 2, .first = -0.22f, .step = 0.44f},
        .top_margins = {.count = 1, .first = 0}},
    .efforts[GGMLQ_NORMAL] = {
        .widths = {.count = 3, .first = 13.9f, .step = 1},
        .shifts = {.count = 3, .first = -0.31f, .step = 0.31f},
        .top_margins = {.count = 2, .first = 0, .step = 1},
        .neighbours = 2},
    .efforts[GGMLQ_BEST] = {
        .widths = {.count = 15, .first = 12.2f, .step = 0.36f},
        .shifts = {.count = 7, .first = -0.66f, .step = 0.22f},
        .top_margins = {.count = 16, .first = -0.5f, .step = 0.3f},
        .refits = 2, .neighbours = 10},
    .efforts[GGMLQ_THOROUGH] = {
        .widths = {.count = 5, .first = 13.4f, .step = 0.9f},
        .shifts = {.count = 4, .first = -0.38f, .step = 0.25f},
        .top_margins = {.count = 3, .first = 0, .step = 0.9f},
        .refits = 1, .neighbours = 4},
};

static const ggmlq_tuning q5_k = {
    .emphasis = 0.5f, .emphasis_with_importance = 0.1f,
    .efforts[GGMLQ_FAST] = {
        .widths = {.count = 1, .first = 30.6f},
        .shifts = {.count = 3, .first = -0.33f, .step = 0.33f},
        .top_margins = {.count = 1, .first = 0.3f}},
    .efforts[GGMLQ_NORMAL] = {
        .widths = {.count = 3, .first = 28.7f, .step = 1.25f},
        .shifts = {.count = 2, .first = -0.23f, .step = 0.46f},
        .top_margins = {.count = 2, .first = 0, .step = 1},
        .neighbours = 2},
    .efforts[GGMLQ_BEST] = {
        .widths = {.count = 19, .first = 26, .step = 0.37f},
        .shifts = {.count = 5, .first = -0.44f, .step = 0.22f},
        .top_margins = {.count = 16, .first = -0.5f, .step = 0.3f},
        .refits = 2, .neighbours = 10},
    .efforts[GGMLQ_THOROUGH] = {
        .widths = {.count = 7, .first = 27.85f, .step = 0.85f},
        .shifts = {.count = 3, .first = -0.33f, .step = 0.33f},
        .top_margins = {.count = 3, .first = 0, .step = 0.9f},
        .refits = 1, .neighbours = 6},
};

static const ggmlq_tuning iq1_s = {
    .emphasis = 0.5f, .emphasis_with_importance = 0.1f,
    .scale_per_rms = 0.14f, .scale_per_peak = 0,
    .efforts[GGMLQ_FAST] = {
        .scales = {.count = 1, .first = 0.95f},
        .wider_scales = {.count = 2, .first = 0.8f, .step = 0.35f},
        .top_multipliers = {.count = 2, .first = 13.8f, .step = 1.5f},
        .wider_tops = {.count = 8, .first = 13, .step = 1.5f},
        .rungs = 1},
    .efforts[GGMLQ_NORMAL] = {
        .scales = {.count = 2, .first = 0.8f, .step = 0.25f},
        .wider_scales = {.count = 4, .first = 0.55f, .step = 0.28f},
        .top_multipliers = {.count = 8, .first = 13.5f, .step = 0.8f},
        .wider_tops = {.count = 24, .first = 12, .step = 0.7f},
        .rungs = 1},
    .efforts[GGMLQ_BEST] = {
        .scales = {.count = 3, .first = 0.7f, .step = 0.2f},
        .wider_scales = {.count = 8, .first = 0.45f, .step = 0.16f},
        .top_multipliers = {.count = 16, .first = 12, .step = 0.3f},
        .wider_tops = {.count = 48, .first = 12, .step = 0.35f},
        .refits = 1, .rungs = 3},
};

static const ggmlq_tuning iq1_m = {
    .emphasis = 0.5f, .emphasis_with_importance = 0.1f,
    .scale_per_rms = 0.14f, .scale_per_peak = 0,
    .efforts[GGMLQ_FAST] = {
        .scales = {.count = 1, .first = 1.02f},
        .wider_scales = {.count = 2, .first = 0.8f, .step = 0.35f},
        .top_multipliers = {.count = 4, .first = 13.25f, .step = 1},
        .wider_tops = {.count = 8, .first = 13, .step = 1.5f},
        .rungs = 1},
    .efforts[GGMLQ_NORMAL] = {
        .scales = {.count = 1, .first = 1.1f},
        .wider_scales = {.count = 4, .first = 0.7f, .step = 0.28f},
        .top_multipliers = {.count = 8, .first = 13.5f, .step = 0.7f},
        .wider_tops = {.count = 24, .first = 12, .step = 0.7f},
        .rungs = 2},
    .efforts[GGMLQ_BEST] = {
        .scales = {.count = 5, .first = 0.6f, .step = 0.17f},
        .wider_scales = {.count = 8, .first = 0.45f, .step = 0.16f},
        .top_multipliers = {.count = 16, .first = 12, .step = 0.3f},
        .wider_tops = {.count = 48, .first = 12, .step = 0.35f},
        .refits = 1, .rungs = 4},
};

static const ggmlq_tuning iq2_xxs = {
    .emphasis = 0.5f, .emphasis_with_importance = 0.1f,
    .scale_per_rms = 0.021f, .scale_per_peak = 0.011f,
    .efforts[GGMLQ_FAST] = {
        .scales = {.count = 2, .first = 0.7f, .step = 0.26f},
        .wider_scales = {.count = 3, .first = 0.55f, .step = 0.35f},
        .top_multipliers = {.count = 4, .first = 29, .step = 1.5f},
        .wider_tops = {.count = 8, .first = 27, .step = 2.5f},
        .rungs = 1},
    .efforts[GGMLQ_NORMAL] = {
        .scales = {.count = 3, .first = 0.6f, .step = 0.23f},
        .wider_scales = {.count = 6, .first = 0.4f, .step = 0.23f},
        .top_multipliers = {.count = 8, .first = 26.7f, .step = 1.4f},
        .wider_tops = {.count = 24, .first = 26, .step = 1},
        .rungs = 1},
    .efforts[GGMLQ_BEST] = {
        .scales = {.count = 12, .first = 0.45f, .step = 0.08f},
        .wider_scales = {.count = 18, .first = 0.35f, .step = 0.08f},
        .top_multipliers = {.count = 24, .first = 22, .step = 0.6f},
        .wider_tops = {.count = 64, .first = 22, .step = 0.45f},
        .refits = 1, .rungs = 4},
};

static const ggmlq_tuning iq2 = {
    .emphasis = 0.5f, .emphasis_with_importance = 0.1f,
    .scale_per_rms = 0.02f, .scale_per_peak = 0.012f,
    .efforts[GGMLQ_FAST] = {
        .scales = {.count = 2, .first = 0.71f, .step = 0.26f},
        .wider_scales = {.count = 3, .first = 0.6f, .step = 0.35f},
        .top_multipliers = {.count = 4, .first = 29, .step = 2},
        .wider_tops = {.count = 8, .first = 27, .step = 2.5f},
        .rungs = 1},
    .efforts[GGMLQ_NORMAL] = {
        .scales = {.count = 3, .first = 0.68f, .step = 0.25f},
        .wider_scales = {.count = 6, .first = 0.43f, .step = 0.25f},
        .top_multipliers = {.count = 8, .first = 26, .step = 1.4f},
        .wider_tops = {.count = 24, .first = 26, .step = 1},
        .rungs = 1},
    .efforts[GGMLQ_BEST] = {
        .scales = {.count = 12, .first = 0.5f, .step = 0.08f},
        .wider_scales = {.count = 18, .first = 0.38f, .step = 0.08f},
        .top_multipliers = {.count = 24, .first = 22, .step = 0.6f},
        .wider_tops = {.count = 64, .first = 22, .step = 0.45f},
        .refits = 1, .rungs = 4},
};

static const ggmlq_tuning iq3_xxs = {
    .emphasis = 0.5f, .emphasis_with_importance = 0.1f,
    .scale_per_rms = 0.0079f, .scale_per_peak = 0.0127f,
    .efforts[GGMLQ_FAST] = {
        .scales = {.count = 2, .first = 0.84f, .step = 0.18f},
        .wider_scales = {.count = 3, .first = 0.7f, .step = 0.22f},
        .top_multipliers = {.count = 4, .first = 28, .step = 1.4f},
        .wider_tops = {.count = 8, .first = 27, .step = 2.5f},
        .rungs = 1},
    .efforts[GGMLQ_NORMAL] = {
        .scales = {.count = 4, .first = 0.745f, .step = 0.15f},
        .wider_scales = {.count = 7, .first = 0.6f, .step = 0.14f},
        .top_multipliers = {.count = 8, .first = 26, .step = 0.75f},
        .wider_tops = {.count = 24, .first = 26, .step = 1},
        .rungs = 1},
    .efforts[GGMLQ_BEST] = {
        .scales = {.count = 12, .first = 0.62f, .step = 0.06f},
        .wider_scales = {.count = 18, .first = 0.5f, .step = 0.06f},
        .top_multipliers = {.count = 24, .first = 23, .step = 0.5f},
        .wider_tops = {.count = 64, .first = 22, .step = 0.45f},
        .refits = 1, .rungs = 4},
};

static const ggmlq_tuning iq3_s = {
    .emphasis = 0.5f, .emphasis_with_importance = 0.1f,
    .scale_per_rms = 0.03f, .scale_per_peak = 0.056f,
    .efforts[GGMLQ_FAST] = {
        .scales = {.count = 2, .first = 0.86f, .step = 0.14f},
        .wider_scales = {.count = 3, .first = 0.7f, .step = 0.22f},
        .top_multipliers = {.count = 4, .first = 27.5f, .step = 1.2f},
        .wider_tops = {.count = 8, .first = 27, .step = 2.5f},
        .rungs = 1},
    .efforts[GGMLQ_NORMAL] = {
        .scales = {.count = 4, .first = 0.78f, .step = 0.11f},
        .wider_scales = {.count = 7, .first = 0.64f, .step = 0.13f},
        .top_multipliers = {.count = 8, .first = 25.5f, .step = 1},
        .wider_tops = {.count = 24, .first = 26, .step = 1},
        .rungs = 1},
    .efforts[GGMLQ_BEST] = {
        .scales = {.count = 12, .first = 0.64f, .step = 0.06f},
        .wider_scales = {.count = 18, .first = 0.5f, .step = 0.06f},
        .top_multipliers = {.count = 24, .first = 23, .step = 0.5f},
        .wider_tops = {.count = 64, .first = 22, .step = 0.45f},
        .refits = 1, .rungs = 4},
};
/* clang-format on */

const ggmlq_tuning *ggmlq_tuning_of(int type) {
    switch (type) {
    case q4_0_id: return &q4_0;
    case q5_0_id: return &q5_0;
    case q3_k_id: return &q3_k;
    case q6_k_id: return &q6_k;
    case iq4_nl_id:
    case iq4_xs_id: return &iq4;
    case q4_1_id: return &q4_1;
    case q5_1_id: return &q5_1;
    case q2_k_id: return &q2_k;
    case q4_k_id: return &q4_k;
    case q5_k_id: return &q5_k;
    case iq1_s_id: return &iq1_s;
    case iq1_m_id: return &iq1_m;
    case iq2_xxs_id: return &iq2_xxs;
    case iq2_xs_id:
    case iq2_s_id: return &iq2;
    case iq3_xxs_id: return &iq3_xxs;
    case iq3_s_id: return &iq3_s;
    default: return NULL;
    }
}
