//! Tests of the volume with no mount, on a simulated drive.

mod bandwidth;
mod behaviour;
mod drive;
mod learning;
mod media;
mod model;
mod random_client;
mod schedules;
mod test_volume;
