//! Checks that every timetable that parses round-trips through `Display`, and can control a limiter. Text that
//! parses both as one timetable and as a pair must give equal timetables.
#![no_main]

use tokio_shaper::Limiter;
use tokio_shaper::adaptive::Timetable;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let single = text.parse::<Timetable>().ok();
    let pair = Timetable::from_bwlimit_pair(text).ok();
    if let (Some(single), Some((upload, download))) = (&single, &pair) {
        assert_eq!([upload, download], [single; 2]);
    }
    for timetable in pair.into_iter().flat_map(<[Timetable; 2]>::from).chain(single) {
        assert_eq!(timetable.to_string().parse().as_ref(), Ok(&timetable));
        let limiter = Limiter::new("100/s".parse().unwrap());
        let _controller = timetable.steer(limiter.clone());
        assert!(limiter.available() <= 100);
    }
});
