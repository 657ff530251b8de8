//! Tests of the volume with no mount, on a simulated drive.

mod bandwidth;
mod behaviour;
mod caller;
mod drive;
mod learning;
mod media;
mod model;
mod rig;
mod schedules;
