//! Walks a copied stack by its call frame information.
