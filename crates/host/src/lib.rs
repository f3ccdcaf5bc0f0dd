//! The one seam to the running kernel.
