import numpy as np
from scipy import linalg

from monai_bundle.training.estimators.cca import RidgeCCA


def test_ridge_cca_dual_solution_matches_primal():
    scale = np.linspace(0.1, 3, 544 * 2)
    feature_maps = np.random.default_rng(0).normal(size=(300, 544 * 2)) * scale
    cca = RidgeCCA().fit(feature_maps)
    x = (feature_maps - feature_maps.mean(0)) / cca.scale_.repeat(2)
    y = x.reshape(300, 544, 2).mean(2)

    def compute_whitening(view):
        scatter = view.T @ view
        ridge = cca.ridge * linalg.norm(scatter, 2) * np.eye(len(scatter))
        return linalg.inv(linalg.sqrtm(scatter + ridge))

    x_whitening, y_whitening = compute_whitening(x), compute_whitening(y)
    u, correlations, vt = linalg.svd(x_whitening @ x.T @ y @ y_whitening)
    expected = x @ x_whitening @ u[:, :5] + y @ y_whitening @ vt[:5].T
    np.testing.assert_allclose(cca.correlations_, correlations[:265], rtol=1e-3)
    np.testing.assert_allclose(
        np.abs(cca.transform(feature_maps)[:, :5]), np.abs(expected), atol=1e-3
    )


def test_ridge_cca_ignores_null_space_of_teacher_projection():
    rng = np.random.default_rng(0)
    projection, feature_maps = rng.normal(size=(60, 544)), rng.normal(size=(200, 544, 2))
    noise = 10 * linalg.null_space(projection) @ rng.normal(size=(200, 484, 2))

    def fuse_features(samples):
        flattened = samples.reshape(200, -1)
        return np.abs(
            RidgeCCA(5, teacher_projection=projection).fit(flattened).transform(flattened)
        )

    assert fuse_features(feature_maps).std() > 0.01
    np.testing.assert_allclose(
        fuse_features(feature_maps + noise), fuse_features(feature_maps), atol=1e-6
    )
