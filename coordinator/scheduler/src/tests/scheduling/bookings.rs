//! Booking whole nodes, and what that means for other jobs.

use remuda_common::{
    api::booking::{Booking, BookingRequest},
    base::{
        error::UserError,
        units::{Gpus, Seconds},
    },
    job::{
        spec::JobSpec,
        state::JobState::{Failed, Pending, Running, Starting},
    },
};

use crate::tests::scenario::{Scenario, gpus, limited, of_class};

const POLICY: &str = "
    min_run = '1m'
    classes.default = {}
    classes.fixed.policy = 'fixed-share'
    classes.booked = { policy = 'reserve', priority = 1, max_time = '1h', allotment.gpus = 4 }";

fn book(
    cluster: &mut Scenario,
    user: &str,
    after_s: u64,
    length_s: u64,
) -> Result<Booking, UserError> {
    let request = BookingRequest {
        start: Some(cluster.now + Seconds(after_s)),
        length: Some(Seconds(length_s)),
        ..BookingRequest::default()
    };
    let booking = cluster.scheduler.book(cluster.now, user.parse().unwrap(), request, false);
    cluster.settle();
    booking
}

#[test]
fn a_booked_node_is_lent_until_its_window_and_is_then_its_owners_alone() {
    let mut cluster = Scenario::under(POLICY, &[4]);
    let booking = book(&mut cluster, "ann", 600, 600).unwrap();
    let inside = JobSpec { booking: Some(booking.id), ..gpus(1) };
    let booked = cluster.by("ann").submit(inside.clone());
    assert_eq!(cluster.reason(booked), "booking 1 starts at 1970-01-01T00:10:00Z");
    assert!(
        cluster.by("bo").try_submit(inside, false).unwrap_err().message.contains("not its guest")
    );

    let lent = cluster.run(JobSpec { grace: Seconds(30), ..gpus(1) });
    cluster.run(of_class("fixed", limited(gpus(1), 300)));
    let too_long = cluster.submit(of_class("fixed", limited(gpus(1), 601)));
    assert!(cluster.reason(too_long).contains("a is in booking 1 from"));
    cluster.restart();
    cluster.run_for(560);
    cluster.advance_by(10);
    assert_eq!(cluster.reason(lent), "stopping, to be requeued: preempted for booking 1");
    cluster.run_for(30);
    assert_eq!([booked, lent, too_long].map(|id| cluster.state(id)), [Running, Pending, Pending]);
    assert_eq!(cluster.scheduler.totals().classes[&booking.class].held.gpus.count(), 4.0);

    cluster.run_for(600);
    assert_eq!([booked, lent, too_long].map(|id| cluster.state(id)), [Failed, Running, Running]);
    assert_eq!(cluster.reason(booked), "booking 1 ended");
    let charged =
        cluster.scheduler.state().spent().filter(|spent| spent.consumer.user == "ann".parse().ok());
    assert_eq!(
        charged
            .filter_map(|spent| Some((
                spent.charge?.gpus.count(),
                spent.until.since(spent.from).as_secs()
            )))
            .collect::<Vec<_>>(),
        [(4.0, 600)]
    );
}

#[test]
fn a_booking_that_could_not_be_kept_is_refused() {
    let mut cluster = Scenario::under(POLICY, &[4, 4]);
    cluster.run(of_class("fixed", limited(gpus(1), 900)));
    book(&mut cluster, "ann", 0, 600).unwrap();
    for (user, after_s, length_s, said) in [
        ("bo", 300, 600, "only 0 nodes of 1 would surely be free"),
        ("bo", 1000, 7200, "lasts from 1s to 1h"),
        ("ann", 1000, 600, "over the allotment of ann"),
    ] {
        let error = book(&mut cluster, user, after_s, length_s).unwrap_err();
        assert!(error.message.contains(said), "{error}");
    }
    assert!(cluster.apply("classes.fixed = {}").unwrap_err().message.contains("it has bookings 1"));
    book(&mut cluster, "bo", 600, 600).unwrap();
}

#[test]
fn cancelling_a_booking_frees_its_node_once_it_has_no_jobs() {
    let mut cluster = Scenario::under(POLICY, &[4]);
    let booking = book(&mut cluster, "user", 0, 600).unwrap().id;
    let booked = cluster.run(JobSpec { booking: Some(booking), ..gpus(1) });
    let other = cluster.submit(gpus(1));
    assert_eq!(
        cluster.scheduler.cancel_booking(cluster.now, booking).unwrap_err().message,
        "booking 1 still has jobs: 1"
    );
    cluster.finish(booked);
    assert_eq!(cluster.state(other), Pending);
    cluster.scheduler.cancel_booking(cluster.now, booking).unwrap();
    cluster.settle();
    assert_eq!(cluster.state(other), Starting);
}

#[test]
fn a_booking_is_made_only_so_far_ahead_and_an_admin_is_told_whom_it_bars() {
    let mut cluster = Scenario::under("", &[4]);
    let notes = cluster.apply(POLICY).unwrap().notes;
    assert_eq!(notes.len(), 1);
    assert!(
        notes[0].starts_with("class fixed has no time limit and is not preempted for class booked")
    );
    let error = book(&mut cluster, "ann", 31 * 86_400, 1).unwrap_err();
    assert!(error.message.contains("starts at most 30d from now"), "{error}");
    book(&mut cluster, "ann", 30 * 86_400, 1).unwrap();
}

#[test]
fn a_jobs_grace_period_lies_within_its_booking() {
    let mut cluster = Scenario::under(POLICY, &[4]);
    let booking = Some(book(&mut cluster, "user", 0, 600).unwrap().id);
    let with_grace = |seconds| JobSpec { booking, grace: Seconds(seconds), ..gpus(1) };
    let error = cluster.try_submit(with_grace(301), false).unwrap_err();
    assert!(
        error.message.ends_with("this booking a grace period of at most 5m, not 5m1s"),
        "{error}"
    );
    let booked = cluster.run(with_grace(200));
    book(&mut cluster, "bo", 600, 600).unwrap();
    let other = cluster.by("cy").submit(gpus(1));
    let holder = cluster.why(other).holders.remove(0);
    assert_eq!((holder.expected_end, holder.has_time_limit), (cluster.now + Seconds(600), true));
    cluster.advance_by(399);
    assert_eq!(cluster.stopping(), []);
    cluster.advance_by(1);
    assert_eq!(cluster.stopping(), [booked]);
}

#[test]
fn a_booking_starts_only_once_its_victims_are_sure_to_be_gone() {
    let mut cluster = Scenario::under(POLICY, &[4]);
    let victim = cluster.run(JobSpec { grace: Seconds(300), ..gpus(1) });
    cluster.advance_by(60);
    let error = book(&mut cluster, "ann", 299, 60).unwrap_err();
    assert!(error.message.ends_with("a runs job 1, which may take 5m to stop"), "{error}");
    book(&mut cluster, "bo", 400, 60).unwrap();
    let error = book(&mut cluster, "ann", 0, 101).unwrap_err();
    assert!(error.message.contains("a is in booking 1 until"), "{error}");
    let booking = book(&mut cluster, "ann", 0, 100).unwrap();
    assert_eq!([booking.start, booking.end], [300, 400].map(|after| cluster.now + Seconds(after)));
    assert_eq!(cluster.stopping(), [victim]);
}

#[test]
fn why_names_the_booking_that_fills_an_allotment() {
    let mut cluster = Scenario::under(POLICY, &[4, 4]);
    cluster.by("bo").run(gpus(1));
    book(&mut cluster, "ann", 7200, 600).unwrap();
    let id = cluster.by("ann").submit(of_class("booked", gpus(1)));
    let why = cluster.why(id);
    assert!(why.reasons[0].message.starts_with("over the allotment of ann in class booked"));
    assert_eq!(
        (why.reasons[1].message.as_str(), why.holder_count),
        ("booking 1 counts against that until 1970-01-01T02:10:00Z, though it has not begun", 0)
    );
}

#[test]
fn a_booking_of_an_impossible_size_is_refused_in_terms_of_nodes() {
    let mut cluster = Scenario::under(POLICY, &[4, 4]);
    for (nodes, gpus, said) in [
        (0, 0, "a booking has from 1 to 1024 nodes, not 0"),
        (3, 0, "only 2 nodes could be booked so, of 3 wanted"),
        (1, 9, "has 4 GPUs, of 9 wanted\nhint: `remuda nodes` lists the nodes"),
    ] {
        let request = BookingRequest {
            nodes: Some(nodes),
            gpus: Gpus::whole(gpus),
            ..BookingRequest::default()
        };
        let refused = cluster.scheduler.book(cluster.now, "ann".parse().unwrap(), request, false);
        let error = refused.unwrap_err().to_string();
        assert!(error.ends_with(said), "{error}");
    }
}
