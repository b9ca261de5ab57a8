mod lifecycle;
mod placement;
mod properties;
mod scenario;
