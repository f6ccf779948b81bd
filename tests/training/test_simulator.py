import numpy as np

from rangeline.training.simulator import VEHICLES, simulate_chip, write_simulated_set


def test_files_are_marked_synthetic_and_cover_all_azimuths(sim_test):
    assert sim_test.classes == tuple(vehicle.name for vehicle in VEHICLES)
    assert all(example.truth.synthetic for example in sim_test.examples)
    assert [example.truth.azimuth_deg // 15 for example in sim_test.examples] == [*range(24)] * 4


def test_same_seed_writes_identical_files(sim_few, tmp_path):
    write_simulated_set(tmp_path, chips_per_vehicle=6, depression_deg=17, seed=2)
    for example in sim_few.examples:
        assert (
            tmp_path / example.label / example.path.name
        ).read_bytes() == example.path.read_bytes()


def test_spectrum_occupies_the_same_bins_as_mstar(sim_few):
    spectrum = np.fft.fftshift(np.fft.fft(sim_few.examples[0].chip.pixels), axes=1)
    power = np.square(np.abs(spectrum)).sum(axis=0)
    assert np.flatnonzero(power > 1e-6 * power.max()).tolist() == list(range(14, 114))


def test_shadow_points_away_from_the_radar():
    amplitude = np.abs(simulate_chip(VEHICLES[2], 90, 15, np.random.default_rng(0)).pixels)
    assert amplitude[25:48, 54:74].mean() < 0.5 * amplitude[85:108, 54:74].mean()
