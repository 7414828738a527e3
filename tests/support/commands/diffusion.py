"""A small diffusers pipeline whose blocks are compiled."""

from diffusers import AutoencoderKL, DDIMScheduler, DiTPipeline, DiTTransformer2DModel

transformer = DiTTransformer2DModel(
    sample_size=16,
    num_layers=2,
    patch_size=4,
    attention_head_dim=16,
    num_attention_heads=2,
    in_channels=4,
    out_channels=8,
    norm_type="ada_norm_zero",
    num_embeds_ada_norm=1000,
)
pipe = DiTPipeline(transformer.eval(), AutoencoderKL().eval(), DDIMScheduler()).to("cuda")
transformer._repeated_blocks = ["BasicTransformerBlock"]
pipe.transformer.compile_repeated_blocks(fullgraph=True)
pipe([1], num_inference_steps=3).images[0].save("image.png")
