//! The values of `model_type` for which transformers 5.27 loads packed layers only in some ways, or
//! in none. The `architectures` check in `tests/owners` finds those that a later release adds.

use serde_json::Value;

use crate::files::names::is_listed;

/// Their layers are split, joined, shared or replaced as they load, or are no `Linear`.
pub const REARRANGES: &str = "\
    bailing_hybrid d_fine deformable_detr deimv2 depth_pro dinov2 dinov2_with_registers ergo \
    ernie4_5_vl_moe glm5_next glm5_next_text gradium_phonon_tts gte hrm_text ibert inkling2 \
    inkling2_loop inkling2_loop_text inkling2_text inkling_mm_model jina_embeddings_v3 kimi_k25 \
    kimi_linear lara_mini llama4 llama4_text minimax_m3_vl mistral_large4 molmo2 molmo2_text \
    molmo3 molmo3_text nemo_speechlm nemotron_h_omni nomic_bert olmo_hybrid ovis2_5 param2moe \
    pe_audio_video phimoe qianfan_ocr radio rf_detr rt_detr_v2 sapiens2 sarvam_moe step3p7 tipsv2 \
    tipsv2_text_model tipsv2_vision_model unlimited_ocr wavtokenizer zamba zamba2";

/// Their layers get other names within a block, so no target can single one out.
pub const RENAMES: &str = "\
    audio-spectrogram-transformer axk2 beit cohere_asr cohere_asr_v2 conditional_detr cosmos3_edge \
    cosmos3_omni deepseek_v4 deit detr dory dots3_note exaone grounding-dino hunyuan_vl hy_v3 \
    hy_v4 hy_v4_vl hy_v4_vl_text ijepa laguna lfm3 lfm3_vl liquid_codec lw_detr mask2former \
    maskformer minicpm5_moe mistral_large4_text mm-grounding-dino oneformer pe_audio_video_encoder \
    pi0 pixio pp_doclayout_v2 pp_doclayout_v3 pp_doclayout_v4 rt_detr segformer swin timesfm2_5 \
    vit vit_mae vit_msn vivit";

/// Their initialization runs after loading and reads each layer's `weight`, which a layer that has
/// `weight_packed` lacks.
pub const INITIALIZES_WEIGHTS: &str = "\
    altclip_vision_model blt bridgetower chinese_clip_vision_model clap clipseg clvp cvt d_fine \
    deformable_detr deimv2 dinov2 dinov2_with_registers dinov3_vit falcon falcon_mamba \
    fastspeech2_conformer gpt_bigcode grounding-dino groupvit hiera ijepa kosmos-2 longt5 lw_detr \
    mamba mamba2 mask2former mgp-str mlcd mlcd_vision_model mm-grounding-dino modernbert \
    modernbert-decoder mt5 nanochat neomme omdet-turbo oneformer owlv2 owlvit phi4_multimodal \
    pix2struct pop2piano pp_doclayout_v2 pp_doclayout_v3 pp_doclayout_v4 pvt pvt_v2 radio \
    recurrent_gemma rf_detr rt_detr rt_detr_v2 rwkv sapiens2 seggpt siglip siglip2 \
    siglip2_vision_model siglip_vision_model swiftformer swin2sr switch_transformers t5 \
    timesformer tipsv2_vision_model udop umt5 videoprism videoprism_vision_model vitdet vjepa2 \
    xclip xlstm";

/// The type of the model, or of a part of it but the one under `skipped`, that is in `list`.
pub fn find_model_type<'a>(
    list: &str,
    config: &'a Value,
    skipped: Option<&str>,
) -> Option<&'a str> {
    config["model_type"].as_str().filter(|kind| is_listed(list, kind)).or_else(|| {
        let mut parts = config.as_object()?.iter().filter(|(key, _)| Some(key.as_str()) != skipped);
        parts.find_map(|(_, part)| find_model_type(list, part, None))
    })
}
