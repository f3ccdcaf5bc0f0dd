//! Chunks of records in; profiles or ordered events out.
