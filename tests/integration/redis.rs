//! Redis in each topology, and its faults under load.
