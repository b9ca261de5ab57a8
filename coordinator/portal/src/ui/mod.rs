//! The pieces that pages are made of. They turn data into HTML, and fetch nothing.

pub mod chart;
pub mod components;
pub mod field;
pub mod form;
pub mod format;
pub mod gpu_map;
pub mod paging;
pub mod table;
