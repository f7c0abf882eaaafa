"""Embeds a folder of pictures on a Ray cluster: ray_embed.py MODEL PICTURES OUTPUT"""

import sys

import ray

import paddle_fused_vit as pfv


def main(model: str, pictures: str, output: str) -> None:
    files = ray.data.read_binary_files(pictures, include_paths=True, file_extensions=["jpg", "jpeg", "png"])
    vectors = files.map_batches(
        pfv.Predictor,
        fn_constructor_args=[model],
        fn_kwargs={"task": "embed"},
        batch_size=32,
        num_cpus=1,  # each actor's kernels keep to this many cores
        compute=ray.data.ActorPoolStrategy(min_size=1),
    )
    vectors.write_parquet(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
