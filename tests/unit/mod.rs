//! Tests of the volume with no mount, on a simulated drive.

mod bandwidth;
mod behaviour;
mod drive;
mod learning;
mod model;
mod rig;
mod schedules;
