mod gangs;
mod lifecycle;
mod placement;
mod properties;
mod queue;
mod scenario;
mod why;
